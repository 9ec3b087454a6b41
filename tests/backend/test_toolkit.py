"""Finding and running ptxas and nvdisasm."""

import contextlib
import resource
import tempfile

import pytest

import tilec
from tilec.backend import toolkit

PTX = """.version 7.8
.target sm_80
.address_size 64
.visible .entry fused(.param .u64 out, .param .f32 x) {
    .reg .b64 %a;
    .reg .f32 %x, %y;
    ld.param.u64 %a, [out];
    ld.param.f32 %x, [x];
    mul.f32 %y, %x, %x;
    add.f32 %y, %y, %x;
    st.global.f32 [%a], %y;
    ret;
}"""


@pytest.fixture
def fake_ptxas(tmp_path, monkeypatch):
    def install(release, action=""):
        path = tmp_path / "ptxas"
        path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "release {release}, V" && exit\n{action}\n')
        path.chmod(0o755)
        monkeypatch.setenv("TILEC_PTXAS", str(path))

    return install


@pytest.mark.parametrize("fusion", [True, False])
def test_assembling_and_disassembling(fusion):
    cubin = toolkit.assemble(PTX, "sm_80", fp_fusion=fusion)
    assert cubin.image.startswith(b"\x7fELF") and cubin.registers > 0 and cubin.spill_bytes == 0
    assert ("FFMA" in toolkit.disassemble(cubin.image)) == fusion


def test_the_log_gives_registers_and_spills():
    log = "    88 bytes stack frame, 84 bytes spill stores, 96 bytes spill loads\nptxas info    : Used 255 registers"
    assert (toolkit.Cubin(b"", log).registers, toolkit.Cubin(b"", log).spill_bytes) == (255, 84)


def test_bad_ptx_is_rejected_with_the_line():
    with pytest.raises(toolkit.Rejected, match=r"kernel.ptx, line 9"):
        toolkit.assemble(PTX.replace("mul.f32", "mull.f32"), "sm_80")


def test_an_old_ptxas_is_refused(fake_ptxas):
    fake_ptxas("12.8")
    with pytest.raises(tilec.Error, match="needs ptxas 12.9 or newer; .* is 12.8"):
        toolkit.assemble(PTX, "sm_80")


def test_a_missing_ptxas(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_PTXAS", str(tmp_path / "absent"))
    with pytest.raises(tilec.Error, match="absent does not run.*pip install"):
        toolkit.find_ptxas()


def test_ptxas_has_a_time_limit(fake_ptxas, monkeypatch):
    fake_ptxas("13.0", "exec sleep 600")
    monkeypatch.setenv("TILEC_PTXAS_SECONDS", "0")
    with pytest.raises(tilec.CompilationError, match="did not finish within 0 s"):
        toolkit.assemble(PTX, "sm_80")


@pytest.fixture
def largest_file():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextlib.contextmanager
    def limited(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


def test_a_full_temporary_folder_is_named_and_left_clean(largest_file, tmp_path, monkeypatch):
    image = toolkit.assemble(PTX, "sm_80").image
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for work in (lambda: toolkit.assemble(PTX, "sm_80"), lambda: toolkit.disassemble(image)):
        with pytest.raises(tilec.Error, match=f"temporary folder {tmp_path}: File too large.*TMPDIR") as caught:
            with largest_file(100):
                work()
        assert type(caught.value) is tilec.Error and not list(tmp_path.iterdir())


def test_a_cubin_needs_no_room_on_the_disk(largest_file):
    whole = toolkit.assemble(PTX, "sm_80").image
    with largest_file(len(PTX)):
        image = toolkit.assemble(PTX, "sm_80").image
    assert len(image) == len(whole) > len(PTX)


def test_a_ptxas_that_is_killed_is_no_fault_of_the_ptx(fake_ptxas):
    fake_ptxas("13.0", "kill -9 $$")
    with pytest.raises(tilec.Error, match="ptxas was killed") as caught:
        toolkit.assemble(PTX, "sm_80")
    assert type(caught.value) is tilec.Error
