"""Rules for how code is written: what runs in a loop runs under vmap, and every transform follows autograd.

`transforms.py` stands in for the transforms, and first runs the function as torch would. If that run stops, `runs.py`
undoes its writes and another run follows: on groups of samples (`reads.py`), with batched temporaries (`fresh.py`), or
in a loop with ordinary autograd (`last_resort.py`). `functions.py` and `autograd_calls.py` mend calls where they stand,
with the help of `derivatives.py`. No file knows any library.
"""
