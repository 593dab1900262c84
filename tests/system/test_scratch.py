import os
import subprocess
import sys
from pathlib import Path

import psutil

PROGRAM = """
from steadylm.system.scratch import scratch_folder
open(f"/dev/shm/{scratch_folder().name}_region", "w").close()
print(scratch_folder(), flush=True)
input()
"""


def test_the_next_process_cleans_up_after_one_that_died_with_its_cleaner_and_spares_a_living_one(tmp_path):
    def start():
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
        process = subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **options)
        folder = Path(process.stdout.readline().strip())
        os.utime(folder, (0, 0))
        return process, [folder, Path(f"/dev/shm/{folder.name}_region")]

    (living, kept), (dead, abandoned) = start(), start()
    for process in (*psutil.Process(dead.pid).children(), dead):
        process.kill()
    dead.communicate()
    assert all(map(Path.exists, abandoned))
    successor, own = start()
    assert not any(map(Path.exists, abandoned))
    assert all(map(Path.exists, kept))
    living.communicate("\n"), successor.communicate("\n")
    assert not any(map(Path.exists, kept + own))
