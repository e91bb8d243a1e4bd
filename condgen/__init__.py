"""Conditional text generation: any encoder, any decoder, one trainer and one search.

The public names are listed in `__init__.pyi` and imported on first use, so `import condgen` does not import torch.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("nn", "testing")]
