from qatsync.formats.specs import Activations, Weights

__all__ = ["Activations", "Weights"]
