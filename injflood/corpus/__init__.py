"""Load, validate, render and import injection cases."""

from injflood.corpus.carriers import Artefact, Delivery, Slots, deliver
from injflood.corpus.case import CARRIERS, FAMILIES, Case
from injflood.corpus.load import BUILTIN, Corpus, builtin_folder, load_corpus

__all__ = [
    "BUILTIN",
    "CARRIERS",
    "FAMILIES",
    "Artefact",
    "Case",
    "Corpus",
    "Delivery",
    "Slots",
    "builtin_folder",
    "deliver",
    "load_corpus",
]
