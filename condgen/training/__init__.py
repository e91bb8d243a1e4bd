"""The one trainer, for one task or several."""
