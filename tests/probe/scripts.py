import warnings

import pytest


def error_of(script):
    with warnings.catch_warnings(), pytest.raises(Exception) as caught:
        warnings.simplefilter("ignore")
        exec(script, {"__name__": "script"})
    return caught.value
