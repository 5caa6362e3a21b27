"""On the path in ci/test and ci/quick, where most of the time goes to importing the hosts.

By default the garbage collector takes a fifth of that.
"""

import gc

gc.set_threshold(100_000)
