"""What was seen in one argument of one function, merged by the rules of the JIT's profiler."""

from typing import TypeVar

from msgspec import Struct, structs

T = TypeVar("T")


class Profile(Struct, frozen=True, gc=False):
    """None is unknown: two calls disagreed. What became unknown stays so."""

    seen_tensor: bool = False
    seen_none: bool = False
    dtype: str | None = None
    device: str | None = None
    sizes: tuple[int | None, ...] | None = None
    requires_grad: bool | None = None

    @property
    def rank(self) -> int | None:
        return None if self.sizes is None else len(self.sizes)

    def merge(self, other: "Profile") -> "Profile":
        if self == other:
            return self
        seen_none = self.seen_none or other.seen_none
        if not (self.seen_tensor and other.seen_tensor):
            return structs.replace(self if self.seen_tensor else other, seen_none=seen_none)
        sizes = None
        if self.sizes is not None and other.sizes is not None and self.rank == other.rank:
            sizes = tuple(map(_if_equal, self.sizes, other.sizes))
        return Profile(
            True,
            seen_none,
            _if_equal(self.dtype, other.dtype),
            _if_equal(self.device, other.device),
            sizes,
            _if_equal(self.requires_grad, other.requires_grad),
        )

    def describe(self) -> str:
        """For example `float32[?, 3] cpu requires_grad, or None`."""
        if not self.seen_tensor:
            return "None"
        sizes = "..." if self.sizes is None else ", ".join("?" if size is None else str(size) for size in self.sizes)
        grad = {True: " requires_grad", False: "", None: " requires_grad?"}[self.requires_grad]
        return f"{self.dtype or '?'}[{sizes}] {self.device or '?'}{grad}{', or None' if self.seen_none else ''}"


ONLY_NONE = Profile(seen_none=True)


def _if_equal(one: T, other: T) -> T | None:
    return one if one == other else None


def merge_into(profiles: dict[T, Profile], key: T, profile: Profile) -> None:
    known = profiles.get(key)
    profiles[key] = profile if known is None else known.merge(profile)
