"""Moved to the engine."""

from opmatrix.engine.spelling import CONSTRUCTOR, SpellTensor, spell_arguments

__all__ = ["CONSTRUCTOR", "SpellTensor", "spell_arguments"]
