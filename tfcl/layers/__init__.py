"""Keras layers. Each is registered for serialization and works in any `keras.Model`."""

from tfcl.layers.annealing import AnnealingControl
from tfcl.layers.gates import ContextGate, GatedDense
from tfcl.layers.gaussian_mixture import GaussianMixture
from tfcl.layers.low_rank_mixture import LowRankMixture
from tfcl.layers.readout import Readout
from tfcl.layers.resizing import SmoothResizing
from tfcl.layers.sentence_encoder import SentenceEncoder
from tfcl.layers.sentence_pieces import SentencePieces
from tfcl.layers.vae import ClassPrior, ConditionalDecoder, ConditionalEncoder, GaussianHead
from tfcl.layers.vision_transformer import VisionTransformer
from tfcl.layers.word_pieces import WordPieces

__all__ = [
    "AnnealingControl",
    "ClassPrior",
    "ConditionalDecoder",
    "ConditionalEncoder",
    "ContextGate",
    "GatedDense",
    "GaussianHead",
    "GaussianMixture",
    "LowRankMixture",
    "Readout",
    "SentenceEncoder",
    "SentencePieces",
    "SmoothResizing",
    "VisionTransformer",
    "WordPieces",
]
