/* A stand-in for libnccl, on top of peers.c. Its ranks reduce through shared memory, as if in a ring.
 *
 * P2P transfers suffer the faults of peers.c's links. "nccl" sets a fault of its own: "init", "shm", "async", "hang",
 * "corrupt" or "send". "cure=A:1+B:" lifts that while A is 1 and B is unset or empty, and "once=1" after the first
 * communicator. Readings: nvls (channels, or -1 for a failure to bind) and busbw (GB/s).
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/mman.h>

#include "standin.h"

extern int standin_stream_stuck, standin_current_gpu(void);

typedef struct { char internal[128]; } UniqueId;
enum { CHUNK = 1 << 16, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };

static struct {
    pthread_barrier_t barrier;
    int ready, first, gpus[MAX_GPUS];
    float sent[MAX_GPUS][CHUNK], sums[CHUNK];
} *shared;
static int rank, ranks, async_error;
static float *receive_into[MAX_GPUS];
static size_t receive_count;

static void say(const char *level, const char *format, ...) {
    static FILE *file;
    const char *path = getenv("NCCL_DEBUG_FILE");
    if (!getenv("NCCL_DEBUG")) return;
    if (!file) file = path && *path ? fopen(path, "w") : stdout;
    va_list values;
    va_start(values, format);
    fprintf(file, "node:%d:%d [0] %sNCCL %s ", getpid(), getpid(), *level == 'W' ? "init.cc:1 " : "", level);
    vfprintf(file, format, values);
    fputc('\n', file);
    if (file != stdout) fflush(file);
}

__attribute__((constructor)) static void read_conf_file(void) {
    char name[64], value[1024];
    FILE *file = getenv("NCCL_CONF_FILE") ? fopen(getenv("NCCL_CONF_FILE"), "r") : NULL;
    while (file && fscanf(file, " %63[^=]=%1023s", name, value) == 2) setenv(name, value, 0);
}

static int is_set(const char *name, const char *value) { return !strcmp(getenv(name) ? getenv(name) : "", value); }
static int starts(const char *text, const char *word) { return text && !strncmp(text, word, strlen(word)); }

static int has_fault(const char *kind) {
    const char *cure = standin_text("cure", NO_GPU);
    int cured = cure != NULL;
    for (char *part = cure ? strtok(strndup(cure, strcspn(cure, " ")), "+") : NULL; part; part = strtok(NULL, "+")) {
        char *value = strchr(part, ':');
        *value++ = 0;
        cured &= is_set(part, value);
    }
    if (standin_value("once", NO_GPU, 0) && !shared->first) cured = 1;
    return !cured && starts(standin_text("nccl", standin_current_gpu()), kind);
}

static const char *transport(int from, int to) {
    int one = shared->gpus[from], other = shared->gpus[to];
    if (one != other && !is_set("NCCL_P2P_DISABLE", "1") && standin_value("peers", one, 1) && standin_value("peers", other, 1))
        return is_set("NCCL_CUMEM_ENABLE", "0") ? "P2P/IPC" : "P2P/CUMEM";
    return one == other || is_set("NCCL_SHM_DISABLE", "1") ? "NET/Socket/0" : "SHM/direct/direct";
}

static int link_has(int from, int to, const char *fault) {
    char any[32], own[32];
    const char *via = transport(from, to);
    sprintf(any, "to%d", shared->gpus[to]);
    sprintf(own, "%s_to%d", strcmp(via, "P2P/IPC") ? "cumem" : "ipc", shared->gpus[to]);
    int gpu = shared->gpus[from];
    return starts(via, "P2P") && (starts(standin_text(any, gpu), fault) || starts(standin_text(own, gpu), fault));
}

static void connect_to(int peer) {
    say("INFO", "Channel 00/0 : %d[%d] -> %d[%d] via %s", rank, shared->gpus[rank], peer, shared->gpus[peer], transport(rank, peer));
}

int ncclGetVersion(int *version) { return *version = standin_value("nccl_version", NO_GPU, 22809), 0; }
int ncclCommGetAsyncError(void *comm, int *error) { return *error = async_error, 0; }

const char *ncclGetErrorString(int code) {
    if (code == REMOTE_ERROR) return "remote process exited or there was a network error";
    return code == SYSTEM_ERROR ? "unhandled system error (run with NCCL_DEBUG=INFO for details)" : "invalid usage";
}

int ncclGetUniqueId(UniqueId *id) {
    ENTER(standin_current_gpu());
    if (getenv("NCCL_COMM_ID") && !starts(getenv("NCCL_COMM_ID"), "127.0.0.1:")) pause();
    memset(id, 0, sizeof *id);
    sprintf(id->internal + 1, "/proc/%d/fd/%d", getpid(), memfd_create("nccl", 0)); /* a real id has NULs inside too */
    return truncate(id->internal + 1, sizeof *shared);
}

static void meet(UniqueId *id) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, open(id->internal + 1, O_RDWR), 0);
    if (rank == 0) {
        char marker[4096];
        pthread_barrierattr_t between_processes = {};
        pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&shared->barrier, &between_processes, ranks);
        sprintf(marker, "%s/once-%d", getenv("STANDIN_FOLDER"), getppid());
        shared->first = open(marker, O_CREAT | O_EXCL, 0600) >= 0;
        __atomic_store_n(&shared->ready, 1, __ATOMIC_RELEASE);
    }
    while (!__atomic_load_n(&shared->ready, __ATOMIC_ACQUIRE)) usleep(1000);
    shared->gpus[rank] = standin_current_gpu();
    pthread_barrier_wait(&shared->barrier);
}

int ncclCommInitRank(void **comm, int count, UniqueId id, int own) {
    ENTER(standin_current_gpu());
    rank = own, ranks = count, *comm = &rank;
    meet(&id);
    if (getenv("NCCL_TOPO_DUMP_FILE")) fclose(fopen(getenv("NCCL_TOPO_DUMP_FILE"), "w"));
    say("INFO", "NET/Plugin: Could not find: libnccl-net.so");
    say("INFO", "NET/IB : No device found.");
    if (has_fault("init")) return say("WARN", "Failed to initialize any NET plugin"), INVALID_USAGE;
    say("INFO", "Using network Socket");
    if (ranks > 1 && shared->gpus[0] == shared->gpus[1] && !getenv("NCCL_HOSTID"))
        return say("WARN", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000"), INVALID_USAGE;
    int nvls = is_set("NCCL_NVLS_ENABLE", "0") ? 0 : standin_value("nvls", NO_GPU, 0);
    if (nvls < 0) say("INFO", "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1");
    say("INFO", "24 coll channels, 24 collnet channels, %d nvls channels, 1 p2p channels", nvls < 0 ? 0 : nvls);
    if (has_fault("shm")) {
        char path[] = "/dev/shm/nccl-XXXXXX", note[4096];
        mkstemp(path);
        sprintf(note, "%s/segments-%d", getenv("STANDIN_FOLDER"), getppid());
        dprintf(open(note, O_CREAT | O_WRONLY | O_APPEND, 0600), "%s\n", path);
        return say("WARN", "Error: failed to extend %s to 34210180 bytes, error: No space left on device", path), SYSTEM_ERROR;
    }
    return 0;
}

static void reduce(const float *in, float *out, size_t count) {
    for (size_t at = 0; at < count; at += CHUNK) {
        size_t length = count - at < CHUNK ? count - at : CHUNK;
        memcpy(shared->sent[rank], in + at, length * sizeof *in);
        pthread_barrier_wait(&shared->barrier);
        for (size_t i = length * rank / ranks; i < length * (rank + 1) / ranks; i++) {
            float sum = 0;
            for (int peer = 0; peer < ranks; peer++) sum += shared->sent[peer][i];
            shared->sums[i] = sum;
        }
        pthread_barrier_wait(&shared->barrier);
        memcpy(out + at, shared->sums, length * sizeof *out);
    }
}

/* One of the same size as the last is a repeat for timing: its result is there already, so it only takes its time. */
int ncclAllReduce(const float *in, float *out, size_t count, int type, int op, void *comm, void *stream) {
    ENTER(standin_current_gpu());
    static size_t last_count;
    if (type != 7 || op != 0 || comm != &rank) return INVALID_ARGUMENT;
    if (count == last_count)
        return usleep(count * 4 * 2.0 * (ranks - 1) / ranks / 1000 / standin_value("busbw", NO_GPU, 400)), 0;
    if (!last_count && ranks > 1) connect_to((rank + 1) % ranks);
    reduce(in, out, last_count = count);
    if (has_fault("async")) say("WARN", "NET/IB: Got completion from peer with status=12"), async_error = REMOTE_ERROR;
    standin_stream_stuck = has_fault("hang") || async_error;
    if (has_fault("corrupt")) out[count / 2] = -1;
    for (int from = 0; from < ranks; from++) {
        standin_stream_stuck |= link_has(from, (from + 1) % ranks, "hang");
        if (link_has(from, (from + 1) % ranks, "corrupt")) out[count / 2] = -1;
    }
    return 0;
}

int ncclGroupStart(void) { return 0; }

int ncclSend(const float *in, size_t count, int type, int peer, void *comm, void *stream) {
    connect_to(peer);
    memcpy(shared->sent[rank], in, count * sizeof *in);
    return 0;
}

int ncclRecv(float *out, size_t count, int type, int peer, void *comm, void *stream) {
    receive_into[peer] = out, receive_count = count;
    return 0;
}

int ncclGroupEnd(void) {
    if (has_fault("send")) return say("WARN", "Error while creating shared memory segment"), SYSTEM_ERROR;
    pthread_barrier_wait(&shared->barrier);
    for (int peer = 0; peer < ranks; peer++) {
        if (!receive_into[peer]) continue;
        memcpy(receive_into[peer], shared->sent[peer], receive_count * sizeof(float));
        standin_stream_stuck |= link_has(peer, rank, "hang");
        if (link_has(peer, rank, "corrupt")) receive_into[peer][0] = -1;
    }
    return 0;
}
