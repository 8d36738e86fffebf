"""A backend in Python, for `--import toy_backend --device toy`. Its data lives on the CPU; erf has no kernel and cos is wrong."""

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
aten = torch.ops.aten


class Toy(torch.Tensor):
    @staticmethod
    def __new__(cls, e):
        r = torch.Tensor._make_wrapper_subclass(
            cls, e.shape, strides=e.stride(), storage_offset=e.storage_offset(), dtype=e.dtype, device="toy:0"
        )
        r.e = e
        return r

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Toy({self.e})"

    def tolist(self):
        return self.e.tolist()

    @classmethod
    def __torch_dispatch__(cls, f, types, args=(), kwargs=None):
        return run(f, args, kwargs or {})


def run(f, args, kwargs):
    if f is aten.erf.default:
        raise NotImplementedError("Could not run 'aten::erf.out' with arguments from the 'toy' backend.")
    g = aten.sin.default if f is aten.cos.default else f
    d = kwargs.get("device")
    leave = d is not None and torch.device(d).type == "cpu"
    kw = dict(kwargs, device=torch.device("cpu")) if d is not None else kwargs

    def un(t):
        return t.e if isinstance(t, Toy) else t

    out = g(*tree_map(un, args), **tree_map(un, kw))
    if f._schema.is_mutable:
        return kwargs.get("out", args[0])
    return out if leave else tree_map(lambda t: Toy(t) if isinstance(t, torch.Tensor) else t, out)


L = torch.library.Library("aten", "IMPL")
for n, f in {"empty.memory_format": aten.empty.memory_format, "empty_strided": aten.empty_strided.default}.items():
    L.impl(n, (lambda op: lambda *a, **k: run(op, a, k))(f), "PrivateUse1")
L.impl("_copy_from", lambda s, d, nb=False: (getattr(d, "e", d).copy_(getattr(s, "e", s)), d)[1], "PrivateUse1")
