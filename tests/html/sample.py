"""Text that must stay text, and a matrix as large as all of torch."""

import random
from functools import cache

from opmatrix.model.names import Names
from opmatrix.model.records import Catalog
from opmatrix.model.transforms import TESTED_TRANSFORMS
from opmatrix.views import html
from tests.builders import failed
from tests.tracker.support import YES, matrix

REASON = '</script><!--<script> <b id="planted">bold</b> &amp; {{ 7 * 7 }} caf\xe9'
REPRO = 'import torch\n\nif 1 < 2:\n    print("</script>")\n'
NO_FORMULA = (
    "NotImplementedError: Trying to use forward AD with _scaled_dot_product_flash_attention_for_cpu that does not "
    "support it because it has not been implemented yet."
)
IMMUTABLE = "RuntimeError: ZeroTensors are immutable. Please use the materialized zero tensor obtained using .clone()."
CONTROL_FLOW = (
    "RuntimeError: vmap: It looks like you're attempting to use a Tensor in some data-dependent control flow."
)


@cache
def large_page():
    """1,500 operators, with 3,000 reproductions of 600 bytes that are half random digits."""
    draw = random.Random(0)

    def cell(name, number):
        if number % 9 > 1:
            return YES
        values = [round(draw.gauss(0, 1), 4) for _ in range(36)]
        repro = f"import torch\nx = torch.tensor({values})\ntorch.{name}(x)\n".ljust(600, "#")
        return failed("raises", f"RuntimeError: {name} has no rule ({number})", [f"aten::{name}"], repro=repro)

    names = [f"nn.functional.operator_{number}" for number in range(1500)]
    cells = {name: tuple(cell(name, number) for number in range(9)) for name in names}
    return render_html(matrix(cells, TESTED_TRANSFORMS))


def render_html(matrix, template=None):
    names = Names(Catalog(matrix.basis.build, (), (), {}, (), ()))
    return html.render_html(matrix, html.page_data(matrix, matrix, names), template)
