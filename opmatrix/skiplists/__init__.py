"""Reading PyTorch's functorch test files without running them.

The files say which operators fail under which transform, in sets of `xfail(...)` and `skip(...)` that are joined,
edited and handed to `@skipOps`. They cannot simply be imported: they need the checkout's own torch, and may be anyone's
code. So this package is a small interpreter over the syntax tree, which goes through a file as an import would:

1. `source.py` parses a file, and finds the comments that give an entry's reason.
2. `statements.py`, `calls.py` and `expressions.py` evaluate it, into the stand-in values of `values.py`.
3. `entries.py` knows what each entry and decorator of PyTorch's test suite does.
4. `reader.py` collects the nine tests, with the entries and the guards of each.
5. `patch.py` goes the other way, and writes a diff that changes entries. `source.py` edits the text.

The interpreter never guesses. A value that it cannot work out is `Opaque`. Code that may or may not run, such as the
body of an `if` on an unknown flag, is followed with a `doubt`: the syntax node that causes the uncertainty. Whatever
that code adds to a set or removes from it keeps the node. An opaque or doubtful entry becomes an `unresolved`
declaration with that file and line, which makes the cells that it may touch Unknown.
"""
