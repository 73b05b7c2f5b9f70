"""Runs reference BLAS's level-3 testers (Debian's libblas-test) against gemm_core.blas.

Usage: python -m tests.reference_blas FOLDER_OF_XBLAT3D DEVICE
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CALLS = 17496
# Read here, since the first use of sysconfig is not safe on several threads.
LIBPYTHON = Path(sysconfig.get_config_var("LIBDIR")) / sysconfig.get_config_var("INSTSONAME")


def passes(letter, testers, device, shim):
    work = shim.parent / letter
    work.mkdir()
    # The other level-3 routines are not ours.
    script = re.sub(
        r"^(.(?!GEMM )\w{4,5} +)T ",
        r"\1F ",
        (testers / f"{letter}blat3.in").read_text(),
        flags=re.MULTILINE,
    )
    variables = {
        "LD_PRELOAD": str(shim),
        "SHIM_LIBPYTHON": str(LIBPYTHON) if LIBPYTHON.exists() else LIBPYTHON.name,
        "SHIM_DEVICE": device,
        "PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path),
        "PYTHONHOME": sys.base_prefix,
        "OPENBLAS_NUM_THREADS": "1",
    }
    subprocess.run(
        testers / f"xblat3{letter}",
        input=script,
        text=True,
        cwd=work,
        env=os.environ | variables,
        check=True,
    )
    # The testers exit with 0 whatever they find.
    report = (work / f"{letter}blat3.out").read_text()
    print(*(line for line in report.splitlines() if "GEMM " in line or "***" in line), sep="\n")
    return (
        f"{letter.upper()}GEMM  PASSED THE TESTS OF ERROR-EXITS" in report
        and f"{letter.upper()}GEMM  PASSED THE COMPUTATIONAL TESTS ( {CALLS} CALLS)" in report
        and "***" not in report
        # Had the preloading failed, the system's own BLAS would have passed.
        and (work / "forwarded").stat().st_size == CALLS
    )


def main(testers, device):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        shim = Path(folder) / "shim.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", Path(__file__).with_name("shim.c"), "-ldl", "-o", shim],
            check=True,
        )
        results = list(
            pool.map(lambda letter: passes(letter, Path(testers).absolute(), device, shim), "sdcz")
        )
    sys.exit(0 if all(results) else "a tester failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
