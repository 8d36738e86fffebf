"""How deep a trace looks. The command line and the pytest plugin read this without importing torch."""

LEVELS = ("both", "api", "aten", "kernels")
LEVEL_HELP = (
    "What to record: public API calls, ATen operators, or both (the default). `kernels` adds the operators that "
    "other operators call, as a selective build needs."
)
FORMS_HELP = "Record the form of each API call, so that calls can weigh by their own verdicts (the default)."
SHAPES_HELP = "Also record each argument's dtype, device, sizes and requires_grad."
