"""Stand-ins with planted faults or limits. They are here so that a worker process can import them."""

import os
from contextlib import contextmanager

from scripts.gpu_visit.fake_timer import FakeGpuTimer
from tkernels.launcher.execute import executing_with
from tkernels.offline.compiler import TARGETS


class T4(FakeGpuTimer):
    def target(self):
        return TARGETS["sm_75"]

    def free_bytes(self):
        return 14 * 2**30


class Faulty(FakeGpuTimer):
    """In `assign_negatives`, 1 warp raises, 2 warps write nothing, and one configuration kills its process."""

    @contextmanager
    def session(self):
        def sabotage(launch):
            keywords = launch.plan.keywords
            if launch.kernel.name != "assign_negatives" or launch.device.type == "meta":
                execute(launch)
            elif keywords["num_warps"] == 1:
                raise RuntimeError("illegal memory access")
            elif (keywords["BLOCK"], keywords["num_warps"]) == (256, 4):
                os._exit(9)
            elif keywords["num_warps"] != 2:
                execute(launch)

        with super().session(), executing_with(sabotage) as execute:
            yield
