"""A stand-in for the CUDA driver. Its GPU memory is host memory, and its launches go to the simulator."""

import ctypes
import functools
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as real

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.simulator import simulate
from tilec.launch_plan import TensorMap
from tilec.runtime import driver, machine
from tilec.runtime.arrays import streams
from tilec.runtime.launch import gpu

OK = real.CUresult.CUDA_SUCCESS
PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[\n]*(\[128\])?")


def address_of(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


def read(pointer, kind, count):
    return tuple(ctypes.cast(pointer, ctypes.POINTER(kind))[:count])


class OnGpu:
    """An array in the stand-in's memory, seen through the CUDA array interface."""

    def __init__(self, host, stream=None):
        self.host, self.stream = host, stream
        self.__cuda_array_interface__ = {**host.__array_interface__, "stream": stream}

    def __getitem__(self, index):
        return OnGpu(self.host[index], self.stream)


class FakeDriver:
    def __init__(self):
        self.name, self.capability, self.shared_bytes = "Stand-in GPU", (9, 0), 232_448
        self.refuses_cubins, self.synchronize_status = False, OK
        self.memory, self.devices, self.tensor_maps = {}, {}, []
        self.loading, self.images, self.attributes = None, [], {}
        self.launches, self.copies_back, self.waits = [], [], []
        self.functions, self.launch_attributes, self.launch_status = [], [], OK
        self.capture = real.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        self.version, self.is_busy, self.runs_kernels = 13000, False, True
        self.largest_cluster, self.queried_cluster = 16, None
        """What launches accept, and what the driver claims if that is different."""
        self.other_contexts, self.stream_contexts, self.synchronized = {}, {}, []
        self.reachable = set()
        """The addresses of arrays that are pinned, or that lie on a peer."""
        self._thread = threading.local()

    def __getattr__(self, name):
        """Types and enumerations are the real ones."""
        assert name.startswith(("CU", "cuuint")), f"the stand-in has no {name}"
        return getattr(real, name)

    def array(self, values, stream=None, device=0):
        values = np.asarray(values)
        address = self._allocate(values.nbytes)
        self.devices[address] = device
        host = self.memory[address].view(values.dtype).reshape(values.shape)
        host[...] = values
        return OnGpu(host, stream)

    def _allocate(self, size):
        storage = np.full(size + 256, 0xEE, np.uint8)
        block = storage[-storage.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def _block_of(self, address, size=0):
        return next(at for at, block in self.memory.items() if at <= address and address + size <= at + block.size)

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def new_context(self, handle, device=0, multiprocessors=4):
        """One that is not primary. It takes the place of any that had the handle."""
        number = 1 + max((each.id for each in self.other_contexts.values()), default=0)
        self.other_contexts[handle] = SimpleNamespace(device=device, multiprocessors=multiprocessors, id=number)
        return handle

    def _context_id(self):
        handle = self.contexts[-1]
        return self.other_contexts[handle].id if handle in self.other_contexts else handle

    def _is_of_this_context(self, stream):
        return self.stream_contexts.get(stream, self.contexts[-1]) == self.contexts[-1]

    def cuCtxGetId(self, context):
        return OK, self.other_contexts[int(context)].id

    def cuCtxGetDevResource(self, context, kind):
        resource = real.CUdevResource()
        resource.sm.smCount = self.other_contexts[int(context)].multiprocessors
        return OK, resource

    def cuStreamGetCtx(self, stream):
        return OK, real.CUcontext(self.stream_contexts.get(stream, self.contexts[-1]))

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, ordinal):
        return OK, real.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return OK, self.name.encode().ljust(length, b"\0")

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGetAttribute(self, attribute, device):
        answers = {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": 4, "OPTIN": self.shared_bytes}
        return OK, answers[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, real.CUcontext(100 + int(device))

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuCtxGetCurrent(self):
        return OK, real.CUcontext(self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self):
        handle = self.contexts[-1]
        return OK, self.other_contexts[handle].device if handle in self.other_contexts else handle - 100

    def cuPointerGetAttribute(self, attribute, address):
        if attribute.name.endswith("DEVICE_POINTER"):
            return (OK, address) if address in self.reachable else (real.CUresult.CUDA_ERROR_INVALID_VALUE, 0)
        return OK, self.devices[self._block_of(address)]

    def cuMemAlloc(self, size):
        assert self.contexts and size
        return OK, real.CUdeviceptr(self._allocate(size))

    def cuMemFree(self, address):
        del self.memory[address]
        return (OK,)

    def cuMemcpyHtoD(self, to, source, size):
        assert self.contexts and self._block_of(to, size)
        ctypes.memmove(to, source, size)
        return (OK,)

    def cuMemcpyDtoH(self, to, source, size):
        assert self.contexts and self._block_of(source, size)
        self.copies_back.append((to, size))
        ctypes.memmove(to, source, size)
        return (OK,)

    def cuStreamSynchronize(self, stream=None):
        return (self.synchronize_status,)

    def cuCtxSynchronize(self):
        self.synchronized.append(self.contexts[-1])
        return (self.synchronize_status,)

    def cuEventCreate(self, flags):
        return OK, SimpleNamespace(context=self._context_id())

    def cuEventRecord(self, event, stream):
        if not self._is_of_this_context(stream):
            return (real.CUresult.CUDA_ERROR_INVALID_HANDLE,)
        event.stream = stream
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream, event.stream))
        return (OK,)

    def cuEventDestroy(self, event):
        return (OK,)

    def cuModuleLoadData(self, image):
        self.images.append("cubin" if image.startswith(b"\x7fELF") else "ptx")
        assert self.images[-1] == "cubin" or image.endswith(b"\0")
        if self.refuses_cubins and self.images[-1] == "cubin":
            return real.CUresult.CUDA_ERROR_INVALID_IMAGE, None
        return OK, SimpleNamespace(compiled=self.loading, context=self._context_id())

    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in module.compiled.asm["ptx"]
        self.functions.append(module)
        return OK, real.CUfunction(len(self.functions))

    def cuFuncSetAttribute(self, function, attribute, value):
        self.attributes[attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value
        return (OK,)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return OK, 1

    def cuOccupancyMaxActiveClusters(self, function, config):
        size = config.attrs[0].value.clusterDim.x
        return OK, max(4 // size, 1) if size <= (self.queried_cluster or self.largest_cluster) else 0

    def cuStreamIsCapturing(self, stream):
        return OK, self.capture

    def cuEventQuery(self, event):
        assert event.context >= 100 or event.context in [each.id for each in self.other_contexts.values()]
        return (real.CUresult.CUDA_ERROR_NOT_READY if self.is_busy else OK,)

    # The calls that go through ctypes. Each argument is an integer, or a pointer of some type.

    def get_context(self, context):
        ctypes.cast(context, ctypes.POINTER(ctypes.c_void_p))[0] = self.contexts[-1] if self.contexts else 0
        return 0

    def encode_tensor_map(self, into, element, rank, address, extents, strides, box, steps, interleave, swizzle, *rest):
        assert self.contexts and address_of(into) % 64 == 0 and read(steps, ctypes.c_uint32, rank) == (1,) * rank
        choices = real.CUtensorMapDataType(element), real.CUtensorMapSwizzle(swizzle)
        width, span = (int(re.sub(r"\D", "", choice.name) or 0) for choice in choices)
        sizes = read(extents, ctypes.c_uint64, rank), read(strides, ctypes.c_uint64, rank - 1)
        ctypes.c_int64.from_address(address_of(into)).value = len(self.tensor_maps)
        self.tensor_maps.append(
            TensorMap(address_of(address), width // 8, *sizes, read(box, ctypes.c_uint32, rank), span)
        )
        return 0

    def launch(self, config, function, table, extra):
        """The bindings read the config, so its layout is checked against theirs."""
        config = real.CUlaunchConfig(_ptr=address_of(config))
        extents = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        if config.numAttrs:
            (attributes,) = read(config.getPtr() + 40, ctypes.c_void_p, 1)
            attribute = real.CUlaunchAttribute(_ptr=attributes)
            assert config.numAttrs == attribute.value.programmaticStreamSerializationAllowed == 1
            self.launch_attributes.append(attribute.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"))
        return self.launch_kernel(function, *extents, config.sharedMemBytes, int(config.hStream), table, extra)

    def launch_kernel(self, handle, x, y, z, threads, one, also_one, shared_bytes, stream, table, extra):
        """Reads the parameters as the driver does: by the sizes in the PTX."""
        function = self.functions[address_of(handle) - 1]
        assert (threads, one, also_one) == (function.compiled.plan.threads, 1, 1)
        assert self._context_id() == function.context
        if not self._is_of_this_context(stream):
            return int(real.CUresult.CUDA_ERROR_INVALID_HANDLE)
        if function.compiled.plan.cluster > self.largest_cluster:
            return int(real.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE)
        assert shared_bytes <= self.attributes.get("MAX_DYNAMIC_SHARED_SIZE_BYTES", 48 * 1024)
        compiled, parameters = function.compiled, []
        declared = PARAMETER.findall(compiled.asm["ptx"].partition(".entry")[2].partition(")")[0])
        kinds = re.findall(r"%\w+: (\S+?)[ ,)]", re.search(r"llvm.func.*nvvm.kernel", compiled.asm["nvvm"])[0])
        for slot, (bits, is_map), kind in zip(read(table, ctypes.c_void_p, len(kinds)), declared, kinds):
            raw = ctypes.string_at(slot, 8 if is_map else int(bits) // 8)
            number = np.frombuffer(raw, f"{'f' if kind[0] == 'f' else 'i'}{len(raw)}").item()
            parameters.append(self.tensor_maps[number] if is_map else number)
        self.launches.append(SimpleNamespace(compiled=compiled, blocks=(x, y, z), stream=stream, parameters=parameters))
        self.launches[-1].context = self.contexts[-1]
        if self.runs_kernels:
            memory = GlobalMemory({hex(address): block for address, block in list(self.memory.items())})
            simulate(compiled.asm["nvvm"], (x, y, z), parameters, memory, shared_bytes=shared_bytes)
        return int(self.launch_status)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Kernels keep what they have loaded, so a test that uses this needs kernels of its own."""
    fake, load = FakeDriver(), gpu.load_function

    def remember_and_load(compiled, device):
        fake.loading = compiled
        return load(compiled, device)

    def forget_the_driver():
        driver._why_no_gpu.cache_clear()
        driver.device.cache_clear()
        machine._machine.cache_clear()
        streams._borrowed.clear()

    monkeypatch.setattr(driver, "bindings", lambda: fake)
    monkeypatch.setattr(gpu, "load_function", remember_and_load)
    calls = driver.DirectCalls(fake.get_context, fake.launch, fake.encode_tensor_map)
    monkeypatch.setattr(driver, "direct_calls", functools.cache(lambda: calls))
    monkeypatch.delenv("TILEC_BACKEND", raising=False)
    monkeypatch.delenv("TILEC_TARGET", raising=False)
    forget_the_driver()
    yield fake
    forget_the_driver()


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
