/* A stand-in nvidia-smi over the simulated driver. Like the real one, it prints errors to stdout,
 * gives rows in index order, and passes over an id that matches nothing. */
#define IN_NVIDIA_SMI
#include "nvml.c"

static const char *error_text(nvmlReturn_t code) {
    switch (code) {
    case NVML_ERROR_NOT_SUPPORTED: return "N/A";
    case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

/* Writes one cell. Returns 0 for a field that this driver does not know. */
static int cell(nvmlDevice_t h, const char *field, char *out) {
    unsigned small = 0;
    unsigned long long big = 0;
    nvmlUtilization_t rates = {0};
    nvmlMemory_v2_t memory = {0};
    nvmlReturn_t code;
#define FIELD(name, call, ...) \
    if (!strcmp(field, name)) return (code = (call)) ? sprintf(out, "[%s]", error_text(code)) : sprintf(out, __VA_ARGS__)
    char text[96];
    FIELD("uuid", nvmlDeviceGetUUID(h, text, sizeof text), "%s", text);
    FIELD("name", nvmlDeviceGetName(h, text, sizeof text), "%s", text);
    FIELD("driver_version", nvmlSystemGetDriverVersion(text, sizeof text), "%s", text);
    FIELD("index", 0, "%d", card_of(h));
    FIELD("mig.mode.current", nvmlDeviceGetMigMode(h, &small, &small), "%s", small ? "Enabled" : "Disabled");
    FIELD("utilization.gpu", nvmlDeviceGetUtilizationRates(h, &rates), "%u", rates.gpu);
    FIELD("utilization.memory", nvmlDeviceGetUtilizationRates(h, &rates), "%u", rates.memory);
    FIELD("memory.total", memory_of(h, &memory), "%.0f", memory.total / MIB);
    FIELD("memory.used", memory_of(h, &memory), "%.0f", memory.used / MIB);
    FIELD("memory.free", memory_of(h, &memory), "%.0f", memory.free / MIB);
    FIELD("fan.speed", nvmlDeviceGetFanSpeed(h, &small), "%u", small);
    FIELD("temperature.gpu", nvmlDeviceGetTemperature(h, 0, &small), "%u", small);
    FIELD("temperature.memory", field_of(h, NVML_FI_DEV_MEMORY_TEMP, &big), "%.0f", 1.0 * big);
    FIELD("power.draw", nvmlDeviceGetPowerUsage(h, &small), "%.2f", small / 1e3);
    FIELD("enforced.power.limit", field_of(h, NVML_FI_DEV_POWER_CURRENT_LIMIT, &big), "%.2f", big / 1e3);
    FIELD("power.default_limit", field_of(h, NVML_FI_DEV_POWER_DEFAULT_LIMIT, &big), "%.2f", big / 1e3);
    FIELD("clocks.sm", nvmlDeviceGetClockInfo(h, NVML_CLOCK_SM, &small), "%u", small);
    FIELD("clocks.mem", nvmlDeviceGetClockInfo(h, NVML_CLOCK_MEM, &small), "%u", small);
    FIELD("clocks.max.sm", nvmlDeviceGetMaxClockInfo(h, NVML_CLOCK_SM, &small), "%u", small);
    FIELD("clocks_throttle_reasons.active", nvmlDeviceGetCurrentClocksThrottleReasons(h, &big), "0x%016X", (unsigned)big);
    FIELD("ecc.errors.corrected.volatile.total", field_of(h, NVML_FI_DEV_ECC_SBE_VOL_TOTAL, &big), "%.0f", 1.0 * big);
    FIELD("ecc.errors.uncorrected.volatile.total", field_of(h, NVML_FI_DEV_ECC_DBE_VOL_TOTAL, &big), "%.0f", 1.0 * big);
    if (GLOBAL(driver) < 575) return 0;
    FIELD("clocks_event_reasons_counters.sw_power_cap", field_of(h, NVML_FI_DEV_PERF_POLICY_POWER, &big), "%.0f", big / 1e3);
    FIELD("clocks_event_reasons_counters.sw_thermal_slowdown", field_of(h, NVML_FI_DEV_PERF_POLICY_THERMAL, &big), "%.0f", big / 1e3);
    return 0;
}

static int list(void) {
    char uuid[96], name[96];
    for (int card = 0; card < GLOBAL(cards); card++)
        for (int slice = 0; slice <= SLOT(card, V_slices); slice++) {
            uuid_of(handle_of(card, slice), uuid);
            nvmlDeviceGetName(handle_of(card, 0), name, sizeof name);
            if (slice) printf("  MIG 1g.10gb     Device  %d: (UUID: %s)\n", slice - 1, uuid);
            else printf("GPU %d: %s (UUID: %s)\n", card, name, uuid);
        }
    return 0;
}

static int query(const char *fields, const char *ids) {
    int rows = 0;
    for (int card = 0; card < GLOBAL(cards); card++) {
        char copy[2048], row[4096] = "", text[128];
        uuid_of(handle_of(card, 0), text);
        if (ids && (GLOBAL(bare_uuids) || !strstr(ids, text))) continue;
        if (SLOT(card, V_handle_error)) {
            printf("Unable to determine the device handle for GPU0000:3%d:00.0: %s\n", card,
                   error_text((nvmlReturn_t)SLOT(card, V_handle_error)));
            continue;
        }
        snprintf(copy, sizeof copy, "%s", fields);
        for (char *field = strtok(copy, ","); field; field = strtok(NULL, ",")) {
            if (!cell(handle_of(card, 0), field, text)) {
                printf("Field \"%s\" is not a valid field to query.\n\n", field);
                return 2;
            }
            strcat(strcat(row, *row ? ", " : ""), text);
        }
        rows += puts(row) >= 0;
    }
    if (!rows) puts("No devices were found");
    return rows ? 0 : 6;
}

int main(int count, char **arguments) {
    const char *fields = "", *ids = NULL;
    int loop_ms = 0;
    GLOBAL(smi_runs) += 1;
#ifdef _WIN32
    GLOBAL(smi_windows) += GetConsoleWindow() != NULL;
#endif
    hang(2);
    pause_for(GLOBAL(smi_latency));
    while (GLOBAL(smi_floods)) puts("and more, and more, and more");
    if (GLOBAL(smi_error)) {
        printf("Failed to initialize NVML: %s\n", error_text((nvmlReturn_t)GLOBAL(smi_error)));
        return GLOBAL(smi_error) == NVML_ERROR_UNKNOWN ? 0 : (int)GLOBAL(smi_error);
    }
    references = 1;
    for (int i = 1; i < count; i++) {
        if (!strcmp(arguments[i], "-L")) return list();
        if (!strncmp(arguments[i], "--query-gpu=", 12)) fields = arguments[i] + 12;
        if (!strncmp(arguments[i], "--id=", 5)) ids = arguments[i] + 5;
        if (!strncmp(arguments[i], "--loop-ms=", 10)) loop_ms = atoi(arguments[i] + 10);
    }
    for (; loop_ms; pause_for(loop_ms / 1e3)) {
        query(fields, ids);
        fflush(stdout);
    }
    return query(fields, ids);
}
