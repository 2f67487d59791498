"""The names under which the user sets a loader's arguments."""

import sys
import traceback


def prefix_of_settings() -> str:
    """Call this as an iterator is made. Hugging Face's Trainer has `dataloader_num_workers`."""
    if "transformers.trainer" not in sys.modules:
        return ""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    # A callback's loader is the user's own, and the Trainer calls it through another module.
    nearest = next((name for name in modules if name.startswith("transformers.")), "")
    return "dataloader_" if nearest == "transformers.trainer" else ""
