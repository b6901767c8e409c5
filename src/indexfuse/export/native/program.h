/* What `description.py` tells the code that every library shares about one exported function. */
#ifndef INDEXFUSE_PROGRAM_H
#define INDEXFUSE_PROGRAM_H

#include "indexfuse.h"
#include "runtime.h"

enum { ALIGNMENT = 256 }; /* of each block in the workspace */

typedef int (*Function)(Runtime *, int64_t *frame);

/* A temporary. It starts where the last of those below it ends; they are all earlier in the list. */
typedef struct {
    int buffer, below_count;
    const int *below;
} Block;

/* A compiled plan. Its frame holds the params and then the address of each buffer. */
typedef struct {
    Function run;
    Function measure; /* after the params, puts the capacity of each buffer, and then each output's largest shape */
    int words, measured_words, buffer_count, block_count;
    const Block *blocks;
} Entry;

typedef struct {
    int word;        /* of its address, which its flags and shape follow; or of the number */
    const int *dims; /* for each axis, the first word that holds its Dim */
} Input;

typedef struct {
    int buffer, shape_word;
} Output;

typedef struct {
    int word;
    int64_t offset;
} Constant;

typedef struct {
    const char *kind, *message; /* the bytes 1 and 2 stand for the failure's numbers */
    int is_index, is_unsigned;
} Site;

/* A bit of the x86 instruction CPUID, and the registers that the operating system must save. */
typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, state;
} Feature;

typedef struct {
    ix_library library; /* without its functions */
    const Input *inputs;
    const Output *outputs;
    int param_count, constant_count, feature_count;
    const Constant *constants;
    const Feature *features;
    const Site *sites;
    Entry whole, checks; /* the second has only the checks, in program order */
} Program;

extern const Program program;
extern const char constant_bytes[], constant_bytes_end[];

const ix_library *open_library(void);

/* errors.c */
ix_status fail(ix_error *, ix_status, const char *kind, const char *format, ...) __attribute__((format(printf, 4, 5)));
ix_status fail_at_site(ix_error *, Failure);

/* features.c */
void find_features(void);
ix_status check_features(ix_error *);

/* arguments.c */
int64_t array_bytes(int32_t dtype, int32_t rank, const int64_t *shape); /* -1 if that overflows */
ix_status take_inputs(const ix_array *inputs, int64_t *params, ix_error *);
ix_status check_memory(const ix_array *inputs, const ix_array *outputs, const ix_workspace *, ix_error *);

/* cpu.c or cuda.c */
extern const int device_alignment; /* the least, of an array */
void device_open(void);
void device_set_threads(int32_t count);
ix_status device_begin(const ix_workspace *, const char **constants, ix_error *);
/* Adds the device's services to `memory`, which allocates and releases, and runs the entry.
 * Gives a STATUS of runtime.h; for STATUS_RAISED it fills `error`. */
int device_run(const Entry *, Runtime *memory, int64_t *frame, const ix_workspace *, ix_error *);

#endif
