"""Four elastic ranks, of which one dies between two exchanges. The others meet again."""

import os
import signal
import time

from uniter.distributed.base import RankLostError
from uniter.distributed.launch import launched

with launched() as engine:
    engine.gather(None)
    if engine.rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        engine.gather(None)
    except RankLostError:
        engine.rejoin()
    print("met again:", engine.gather(engine.rank), flush=True)
    engine.gather(None)  # the launcher ends the job when the first rank has finished
