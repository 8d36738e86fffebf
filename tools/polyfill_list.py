"""Write the list of polyfill rules, which the manual links to and which commands read without importing torch.

Usage: python -m tools.polyfill_list
"""

import json

from opmatrix.polyfills.switch import all_rules
from opmatrix.system.package import DATA

PATH = DATA / "polyfills.json"


def rule_list() -> str:
    entries = [
        {
            "name": rule.name,
            "family": rule.family,
            "failure": rule.failure,
            "opt_in": rule.opt_in,
            "source": f"{rule.module.replace('.', '/')}.py",
        }
        for rule in sorted(all_rules().values(), key=lambda rule: (rule.family, rule.name))
    ]
    return json.dumps(entries, indent=2) + "\n"


if __name__ == "__main__":
    PATH.write_text(rule_list(), encoding="utf-8")
