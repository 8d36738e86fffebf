"""The calls that weigh nothing: they ask about a tensor or steer autograd, so no transform has to support them."""

from opmatrix.model.names import parse_kernel

_PROPERTIES = """
    data data_ptr const_data_ptr dense_dim device dim dim_order dtype element_size get_device has_names itemsize layout
    name names nbytes ndim ndimension nelement numel qscheme shape size sparse_dim storage storage_offset storage_type
    stride untyped_storage sym_numel sym_size sym_storage_offset sym_stride sym_is_contiguous can_cast promote_types
    result_type _base _cdata _python_dispatch _version
    _get_current_device_index _parse_to _assert
    __cuda_array_interface__ __dlpack_device__ __len__
"""
_AUTOGRAD = """
    backward grad grad_dtype grad_fn output_nr register_hook register_post_accumulate_grad_hook requires_grad
    requires_grad_ retain_grad retains_grad volatile _backward_hooks _grad _grad_fn _post_accumulate_grad_hooks
    _set_grad_enabled _set_fwd_grad_enabled _set_multithreading_enabled _set_view_replay_enabled
"""
_HOUSEKEEPING = """
    __deepcopy__ __dir__ __format__ __hash__ __reduce_ex__ __repr__ __setstate__ record_stream share_memory_
    _record_function_enter _record_function_enter_new _record_function_exit
"""
_NAMES = frozenset((_PROPERTIES + _AUTOGRAD + _HOUSEKEEPING).split())
_READS_VALUES = frozenset({"is_nonzero"})


def is_metadata(spelling: str) -> bool:
    """True for `Tensor.size`, `Tensor.shape` or `is_contiguous`; False for `Tensor.T` and `Tensor.item`."""
    name = spelling.strip().removesuffix("()")
    if kernel := parse_kernel(name):
        last = kernel.base
    elif name.endswith(("_descriptor.__get__", "property.__get__", ".__set__", ".__delete__")):
        return True
    else:
        last = name.removesuffix(".__get__").rpartition(".")[2]
    last = last.lower()
    return last in _NAMES or (last.startswith(("is_", "_is_", "_has_")) and last not in _READS_VALUES)
