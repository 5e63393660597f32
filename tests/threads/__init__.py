"""A stand-in for ``Comms`` whose ranks are threads of the test's process.

The ranks run the real collectives on the real host engine, with pickled copies of their arguments.
Dask's part is left out: placement, recovery, and the diagnosis of a stalled job.
"""

from tests.threads.comms import ThreadComms

__all__ = ["ThreadComms"]
