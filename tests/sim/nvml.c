/* A simulated libnvidia-ml. Its whole state is a file of doubles that driver.py writes and every process
 * maps, so a test can change a reading or plant a fault while a call is in flight. NaN means "not supported".
 * layout.h, which driver.py generates, names the slots. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#ifdef _WIN32
#define NVML_LIB_EXPORT
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "layout.h"
#include "nvml.h"

#define MIB 1048576.0
#define SAMPLE_PERIOD_S (1.0 / 6)  /* nvml.h says: between 1/6 s and 1 s, by product. */
#define GLOBAL(name) state()[G_##name]
#define SLOT(card, slot) state()[GLOBALS + (card) * CARD_SLOTS + (slot)]
#define VALUE(handle, name) SLOT(card_of(handle), V_##name)
#define CHECK(result) do { nvmlReturn_t r_ = (result); if (r_) return r_; } while (0)

static int references, in_flight;

static volatile double *state(void) {
    static volatile double *mapped;
    if (mapped) return mapped;
#ifdef _WIN32
    char path[MAX_PATH];  /* Not getenv: Python's C runtime is another than ours. */
    GetEnvironmentVariableA("SIM_NVML_STATE", path, sizeof path);
    HANDLE file = CreateFileA(path, GENERIC_READ | GENERIC_WRITE,
                              FILE_SHARE_READ | FILE_SHARE_WRITE, NULL, OPEN_EXISTING, 0, NULL);
    mapped = MapViewOfFile(CreateFileMappingA(file, NULL, PAGE_READWRITE, 0, 0, NULL), FILE_MAP_WRITE, 0, 0, 0);
#else
    int file = open(getenv("SIM_NVML_STATE"), O_RDWR);
    mapped = mmap(NULL, STATE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
#endif
    return mapped;
}

static void pause_for(double seconds) {
    struct timespec span = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    if (seconds > 0) nanosleep(&span, NULL);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return GLOBAL(virtual_now) ? GLOBAL(virtual_now) : time.tv_sec + time.tv_nsec / 1e9;
}

/* A handle is no pointer: it holds the card, and the slice from 1 on. */
static nvmlDevice_t handle_of(int card, int slice) { return (nvmlDevice_t)(intptr_t)(0x1000 + card * 16 + slice); }
static int card_of(nvmlDevice_t handle) { return ((intptr_t)handle - 0x1000) / 16; }
static int slice_of(nvmlDevice_t handle) { return (intptr_t)handle % 16; }

static void uuid_of(nvmlDevice_t handle, char *uuid) {
    sprintf(uuid, "%s%04x%04x-5a5a-4bcd-8ef0-123456789abc", slice_of(handle) ? "MIG-" : GLOBAL(bare_uuids) ? "" : "GPU-",
            0xa0a0 + 0x101 * card_of(handle), slice_of(handle));
}

static void hang(double while_at_least) {
    __sync_fetch_and_add(&in_flight, 1);
    while (GLOBAL(hang) >= while_at_least) pause_for(0.002);
    __sync_fetch_and_sub(&in_flight, 1);
}

/* The start of every sensor call: count it, take its time, and fail as planted. */
static nvmlReturn_t sensor(nvmlDevice_t handle, int call, double value) {
    int card = card_of(handle);
    if (!references) return NVML_ERROR_UNINITIALIZED;
    SLOT(card, COUNTS + call) += 1;
    hang(1);
    pause_for(SLOT(card, LATENCIES + call));
#ifndef IN_NVIDIA_SMI  /* A fresh process may work where one that is running has lost the driver. */
    CHECK((nvmlReturn_t)GLOBAL(library_error));
#endif
    if (SLOT(card, ERRORS + call)) return (nvmlReturn_t)SLOT(card, ERRORS + call);
    /* A lost card was seen to go on answering these with old values. */
    int is_stale = SLOT(card, V_error) == NVML_ERROR_GPU_IS_LOST && (call == C_fields || call == C_mem_temp);
    if (SLOT(card, V_error) && !is_stale) return (nvmlReturn_t)SLOT(card, V_error);
    return isnan(value) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

#define ANSWER(handle, call, value, out) do { CHECK(sensor(handle, call, value)); *(out) = (value); return 0; } while (0)

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    hang(2);
    if (GLOBAL(init_error)) return (nvmlReturn_t)GLOBAL(init_error);
    __sync_fetch_and_add(&references, 1);
    return 0;
}

nvmlReturn_t nvmlShutdown(void) {
    if (in_flight) GLOBAL(shutdowns_in_flight) += 1;
    if (references) __sync_fetch_and_sub(&references, 1);
    return 0;
}

#ifdef _WIN32
__declspec(dllexport)
#endif
int simReferences(void) { return references; }

const char *nvmlErrorString(nvmlReturn_t code) { return "Unknown Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "%d.48.01", (int)GLOBAL(driver));
    return 0;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) { *version = GLOBAL(cuda); return 0; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GLOBAL(cards);
    return references ? 0 : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *handle) {
    *handle = handle_of(index, 0);
    return index < GLOBAL(cards) ? (nvmlReturn_t)SLOT(index, V_handle_error) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice_t *handle) {
    char uuid[96];
    if (!references) return NVML_ERROR_UNINITIALIZED;
    for (int card = 0; card < GLOBAL(cards); card++)  /* As nvml.h says: if any GPU has fallen off the bus. */
        if (SLOT(card, V_handle_error) == NVML_ERROR_GPU_IS_LOST) return NVML_ERROR_GPU_IS_LOST;
    for (int card = 0; card < GLOBAL(cards); card++)
        for (int slice = 0; slice <= SLOT(card, V_slices); slice++) {
            uuid_of(*handle = handle_of(card, slice), uuid);
            if (!strcmp(uuid, wanted)) return 0;
        }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t h, char *uuid, unsigned size) { uuid_of(h, uuid); return 0; }
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t h, unsigned *index) { *index = card_of(h); return 0; }

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t h, char *name, unsigned size) {
    const char *names[] = {"Simulated H100", "Simulated GeForce", "Simulated GB10", "\xf8\x95\xa0 card"};
    snprintf(name, size, "%s%s", names[(int)VALUE(h, name)], slice_of(h) ? " MIG 1g.10gb" : "");
    return 0;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t h, unsigned *current, unsigned *pending) {
    *current = *pending = VALUE(h, slices) > 0;
    return VALUE(h, name) ? NVML_ERROR_NOT_SUPPORTED : 0;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t h, unsigned *count) { *count = 7; return 0; }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t h, unsigned *id) { *id = slice_of(h); return 0; }

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t h, unsigned index, nvmlDevice_t *slice) {
    *slice = handle_of(card_of(h), index + 1);
    return index < VALUE(h, slices) ? 0 : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t h, nvmlDevice_t *board) {
    *board = handle_of(card_of(h), 0);
    return slice_of(h) ? 0 : NVML_ERROR_INVALID_ARGUMENT;
}

static double now_on(nvmlDevice_t h) { return VALUE(h, own_now) ? VALUE(h, own_now) : now(); }

/* The share of a sample period in which the stand-in for CUDA kept the card busy. */
static double busy_share(nvmlDevice_t h, double until) {
    double busy_s = 0;
    for (int span = 0; span < MAX_SPANS && span < VALUE(h, spans_begun); span++) {
        double start = fmax(SLOT(card_of(h), SPANS + 2 * span), until - SAMPLE_PERIOD_S);
        double end = fmin(SLOT(card_of(h), SPANS + 2 * span + 1), until);
        busy_s += fmax(0, end - start);
    }
    return fmin(1, busy_s / SAMPLE_PERIOD_S);
}

static double utilization_at(nvmlDevice_t h, double time) {
    int follows_timeline = VALUE(h, has_context) && !VALUE(h, is_util_scripted);
    return follows_timeline ? round(VALUE(h, busy_util) * busy_share(h, time)) : VALUE(h, util);
}

/* A ring of the card's last samples, of which those after `seen_us` are given. */
nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t h, nvmlSamplingType_t type, unsigned long long seen_us,
                                  nvmlValueType_t *kind, unsigned *count, nvmlSample_t *out) {
    if (!out) {  /* pynvml first asks for the size. */
        *count = VALUE(h, buffered);
        return sensor(h, C_samples, VALUE(h, buffered) && !VALUE(h, slices) ? 0 : NAN);
    }
    long long newest = now_on(h) / SAMPLE_PERIOD_S, oldest = newest - *count + 1;
    *kind = NVML_VALUE_TYPE_UNSIGNED_INT;
    *count = 0;
    for (long long tick = oldest; tick <= newest; tick++) {
        nvmlSample_t sample = {.timeStamp = 1e6 * tick * SAMPLE_PERIOD_S};
        if (tick <= 0 || sample.timeStamp <= seen_us) continue;
        sample.sampleValue.uiVal = utilization_at(h, tick * SAMPLE_PERIOD_S);
        out[(*count)++] = sample;
    }
    return *count ? 0 : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t h, nvmlUtilization_t *rates) {
    CHECK(sensor(h, C_utilization, VALUE(h, slices) ? NAN : VALUE(h, util)));
    rates->gpu = utilization_at(h, now_on(h));
    rates->memory = VALUE(h, mem_busy);
    return 0;
}

static nvmlReturn_t memory_of(nvmlDevice_t h, nvmlMemory_v2_t *memory) {
    CHECK(sensor(h, C_memory, VALUE(h, mem_total)));
    memory->total = MIB * (slice_of(h) ? 9984 : VALUE(h, mem_total));
    memory->reserved = MIB * (slice_of(h) || !memory->total ? 0 : 480);
    memory->used = MIB * (slice_of(h) ? 1000 * slice_of(h) : memory->total ? VALUE(h, mem_used) : 0);
    memory->free = memory->total - memory->reserved - memory->used;
    return 0;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t h, nvmlMemory_t *memory) {
    nvmlMemory_v2_t parts;
    CHECK(memory_of(h, &parts));
    *memory = (nvmlMemory_t){.total = parts.total, .free = parts.free, .used = parts.used + parts.reserved};
    return 0;
}

/* These belong to the board, and a slice's handle is refused. */
#define OF_BOARD(h, name) (slice_of(h) ? NAN : VALUE(h, name))

nvmlReturn_t nvmlDeviceGetFanSpeed(nvmlDevice_t h, unsigned *fan) { ANSWER(h, C_fan, OF_BOARD(h, fan), fan); }

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t h, unsigned *mw) {
    ANSWER(h, C_power, 1000 * OF_BOARD(h, power), mw);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t h, nvmlTemperatureSensors_t which, unsigned *temp) {
    ANSWER(h, C_temperature, OF_BOARD(h, temp), temp);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t h, nvmlClockType_t type, unsigned *mhz) {
    if (type == NVML_CLOCK_MEM) ANSWER(h, C_mem_clock, OF_BOARD(h, mem_clock), mhz);
    ANSWER(h, C_sm_clock, OF_BOARD(h, sm_clock), mhz);
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t h, nvmlClockType_t type, unsigned *mhz) {
    ANSWER(h, C_max_clock, OF_BOARD(h, max_sm_clock), mhz);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t h, unsigned long long *reasons) {
    ANSWER(h, C_reasons, OF_BOARD(h, reasons), reasons);
}

static nvmlReturn_t field_of(nvmlDevice_t h, unsigned id, unsigned long long *out) {
    double counted_s = floor(10 * (now() - VALUE(h, counters_since)) + 1e-6) / 10;  /* In jumps of 100 ms. */
    switch (id) {
    case NVML_FI_DEV_MEMORY_TEMP: ANSWER(h, C_mem_temp, OF_BOARD(h, mem_temp), out);
    case NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION: ANSWER(h, C_energy, 1e3 * OF_BOARD(h, mean_power) * counted_s, out);
    case NVML_FI_DEV_PERF_POLICY_POWER: ANSWER(h, C_power_time, 1e9 * OF_BOARD(h, power_share) * counted_s, out);
    case NVML_FI_DEV_PERF_POLICY_THERMAL: ANSWER(h, C_heat_time, 1e9 * OF_BOARD(h, heat_share) * counted_s, out);
    case NVML_FI_DEV_ECC_SBE_VOL_TOTAL: ANSWER(h, C_ecc_corrected, OF_BOARD(h, ecc_corrected), out);
    case NVML_FI_DEV_ECC_DBE_VOL_TOTAL: ANSWER(h, C_ecc_uncorrected, OF_BOARD(h, ecc_uncorrected), out);
    case NVML_FI_DEV_POWER_CURRENT_LIMIT: ANSWER(h, C_limit, 1e3 * OF_BOARD(h, limit), out);
    case NVML_FI_DEV_POWER_DEFAULT_LIMIT: ANSWER(h, C_default_limit, 1e3 * OF_BOARD(h, default_limit), out);
    }
    return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t h, int count, nvmlFieldValue_t *fields) {
    CHECK(sensor(h, C_fields, 0));
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        unsigned long long value = 0;
        field->nvmlReturn = field_of(h, field->fieldId, &value);
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = field->nvmlReturn ? 0 : value;
        if (field->fieldId == NVML_FI_DEV_MEMORY_TEMP) {  /* With rubbish in the rest of the union. */
            field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            field->value.ullVal |= 0xdeadull << 32;
        }
    }
    return 0;
}

#ifndef OLD_DRIVER

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t h, nvmlMemory_v2_t *memory) {
    CHECK((nvmlReturn_t)GLOBAL(memory_v2_error));
    return memory->version == nvmlMemory_v2 ? memory_of(h, memory) : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t h, nvmlTemperature_t *temp) {
    ANSWER(h, C_temperature, OF_BOARD(h, temp), &temp->temperature);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t h, unsigned long long *reasons) {
    ANSWER(h, C_reasons, OF_BOARD(h, reasons), reasons);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t h, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned room = *count;
    if (!out) CHECK(sensor(h, C_processes, 0));  /* pynvml first asks for the number. */
    for (*count = 0; *count < MAX_PROCESSES && SLOT(card_of(h), PROCESSES + 2 * *count); ++*count)
        if (*count < room) {
            out[*count].pid = SLOT(card_of(h), PROCESSES + 2 * *count);
            out[*count].usedGpuMemory = MIB * SLOT(card_of(h), PROCESSES + 2 * *count + 1);
        }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : 0;
}

struct nvmlGpmSample_st { double at, base; };

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t h, nvmlGpmSupport_t *support) {
    support->isSupportedDevice = !isnan(VALUE(h, gpm));
    return sensor(h, C_gpm_support, 0);
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    GLOBAL(gpm_buffers) += 1;
    *sample = calloc(1, sizeof **sample);
    return 0;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    GLOBAL(gpm_buffers) -= 1;
    free(sample);
    return 0;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t h, unsigned slice, nvmlGpmSample_t sample) {
    CHECK(sensor(h, C_gpm_sample, VALUE(h, gpm)));
    *sample = (struct nvmlGpmSample_st){now(), VALUE(h, gpm) + slice};
    return 0;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t h, nvmlGpmSample_t sample) { return nvmlGpmMigSampleGet(h, 0, sample); }

/* Each metric answers with the card's base plus its id, so that a mixed-up id shows. */
nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *query) {
    if (query->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!query->sample1->at || query->sample2->at - query->sample1->at < 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (unsigned i = 0; i < query->numMetrics; i++) {
        query->metrics[i].nvmlReturn = 0;
        query->metrics[i].value = query->sample2->base + query->metrics[i].metricId;
    }
    return 0;
}

#endif
