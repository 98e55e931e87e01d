"""The ready-made trainer behind ``qatsync train``. Start reading at trainer.py."""
