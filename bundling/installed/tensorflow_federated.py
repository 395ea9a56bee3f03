"""Leads to fedexec's copy of TFF, in a Python that was running when fedexec was installed.

Such a Python, as a notebook's is after `%pip install`, has not read `fedexec.pth`.
"""

import importlib
import sys

import fedexec  # noqa: F401

del sys.modules[__name__]
importlib.import_module(__name__)
