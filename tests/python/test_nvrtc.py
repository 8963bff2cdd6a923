"""The choice among several NVRTCs, which are stand-ins here. tests/python/test_kernel_builds.py has real ones."""

import os

import pytest

import twin
from commands import epifuse, run

PROGRAM = "def f(accum): return accum"
# It compiles anything to the text of its own version.
STAND_IN = """
#include <string.h>
static const int archs[] = {ARCHS};
int nvrtcVersion(int* major, int* minor) { *major = MAJOR; *minor = MINOR; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = sizeof archs / sizeof *archs; return 0; }
int nvrtcGetSupportedArchs(int* to) { memcpy(to, archs, sizeof archs); return 0; }
int nvrtcGetCUBINSize(void* program, size_t* size) { *size = strlen(VERSION); return 0; }
int nvrtcGetCUBIN(void* program, char* to) { memcpy(to, VERSION, strlen(VERSION)); return 0; }
""" + "".join(
    f"int nvrtc{name}() {{ return 0; }}\n"
    for name in "CreateProgram DestroyProgram CompileProgram GetProgramLogSize GetProgramLog GetPTXSize GetPTX".split()
)


@pytest.fixture
def install(tmp_path):
    """Gives the environment in which these versions are on the loader's path, in this order."""

    def libraries(*versions, driver=None, archs="80,90"):
        for version in versions:
            major, minor = version.split(".")
            folder = tmp_path / version
            if folder.exists():
                continue
            folder.mkdir()
            (folder / f"libnvrtc-builtins.so.{version}").touch()
            macros = [f"-DMAJOR={major}", f"-DMINOR={minor}", f'-DVERSION="{version}"', f"-DARCHS={archs}"]
            run("cc", "-shared", "-fPIC", *macros, "-xc", "-", "-o", folder / f"libnvrtc.so.{major}", input=STAND_IN)
        env = twin.variables(cache=tmp_path / "cache") | {"EPIFUSE_TWIN_DRIVER_VERSION": driver or 13000}
        return env | {"EPIFUSE_NVRTC": "", "LD_LIBRARY_PATH": os.pathsep.join(str(tmp_path / v) for v in versions)}

    return libraries


def compiled_by(env, arch="sm_90a", status=0):
    return epifuse(f"emit - f16:8x8 f16:8x8 --target cubin --arch {arch}", status, env, input=PROGRAM)


# The minor versions are beyond any real library's, since those on this machine are found too.
@pytest.mark.parametrize(("driver", "best"), [(13000, "13.19"), (12040, "12.19")])
def test_the_newest_that_the_driver_can_run_is_chosen(driver, best, install):
    assert compiled_by(install("12.3", "12.18", "13.18", "12.19", "13.19", driver=driver)) == best


def test_one_that_does_not_know_the_architecture_is_passed_over(install):
    install("13.18", archs="80,90,120,139")
    env = install("13.19", "13.18")
    assert [compiled_by(env, arch) for arch in ("sm_90a", "sm_120", "sm_139")] == ["13.19", "13.18", "13.18"]
    assert "version 13.19, which does not know sm_138" in compiled_by(env, "sm_138", status=2)


def test_one_that_does_not_open_is_passed_over(install, tmp_path):
    env = install("13.19", "13.18")
    (tmp_path / "13.19/libnvrtc.so.13").write_text("truncated")
    assert compiled_by(env) == "13.18"


@pytest.mark.parametrize("version", ["12.1", "12.3"])
def test_one_that_is_too_old_is_refused_by_name(version, install, tmp_path):
    path = tmp_path / version / "libnvrtc.so.12"
    said = compiled_by(install(version, driver=12040) | {"EPIFUSE_NVRTC": path}, status=1)
    assert f"{path} is version {version}, and epifuse needs 12.4 or later" in said
    assert "pip install --upgrade nvidia-cuda-nvrtc-cu12" in said


def test_one_that_is_too_new_for_the_driver_emits_but_does_not_run(install, tmp_path):
    env = install("13.19", driver=12080) | {"EPIFUSE_NVRTC": tmp_path / "13.19/libnvrtc.so.13"}
    assert compiled_by(env) == "13.19"
    said = epifuse("run - f16:8x8 f16:8x8", 1, env, input=PROGRAM)
    assert "version 13.19, whose code a driver for CUDA 12.8 cannot load" in said
