/* Calls the library that export_model.py builds, at several sizes, and checks every element. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { ROWS = 1000, COLUMNS = 64 };

/* Gives the status, or -1 for a wrong result. The ids are taken modulo `rows`. */
static int call(const ix_library *model, int64_t batch, int64_t length, int64_t width, int64_t start, int64_t rows) {
    int64_t *ids = malloc((size_t)(batch * length) * sizeof *ids);
    int32_t columns[COLUMNS];
    float scale[COLUMNS];
    for (int64_t k = 0; k < batch * length; k++) ids[k] = k * 37 % rows;
    for (int k = 0; k < width; k++) columns[k] = k * 5 % COLUMNS, scale[k] = 0.5f * (float)k;

    ix_array inputs[] = {
        {.data = ids, .dtype = IX_INT64, .rank = 2, .shape = {batch, length}},
        {.data = columns, .dtype = IX_INT32, .rank = 1, .shape = {width}},
        {.data = &start, .dtype = IX_INT64},
        {.data = scale, .dtype = IX_FLOAT32, .rank = 1, .shape = {width}},
    };
    ix_array output = {.data = NULL};
    ix_workspace workspace = {.data = NULL};
    ix_error error;
    int status = model->measure(inputs, &output, &workspace, &error);
    if (status == IX_OK) {
        output.data = malloc(output.bytes);
        workspace.data = malloc(workspace.bytes);
        status = model->run(inputs, &output, &workspace, &error);
    }

    if (status == IX_OK) {
        const float *next = output.data;
        if (output.shape[1] != (length > start ? length - start : 0)) status = -1;
        for (int64_t k = 0; status == IX_OK && k < batch * length; k++) {
            for (int c = 0; k % length >= start && c < width; c++) {
                if (*next++ != (float)(ids[k] * COLUMNS + columns[c]) * scale[c]) status = -1;
            }
        }
        printf("%d x %d x %d: %s\n", (int)output.shape[0], (int)output.shape[1], (int)output.shape[2],
               status == IX_OK ? "correct" : "WRONG");
    } else {
        printf("%s: %s\n", error.kind, error.message);
    }
    free(ids), free(output.data), free(workspace.data);
    return status;
}

int main(void) {
    const ix_library *model = ix_open();
    for (int k = 0; k < model->input_count; k++) {
        const ix_port *input = &model->inputs[k];
        printf("%s:", input->name);
        for (const ix_size *size = input->shape; size < input->shape + input->rank; size++) {
            printf(" %s in [%d, %d]", size->name, (int)size->min, (int)size->max);
        }
        printf("%s\n", input->is_number ? " a number" : "");
    }
    int failures = 0;
    failures += call(model, 1, 1, 1, 0, ROWS) != IX_OK;
    failures += call(model, 2, 0, 3, 0, ROWS) != IX_OK;
    failures += call(model, 3, 7, 19, 2, ROWS) != IX_OK;
    failures += call(model, 16, 300, 64, 5, ROWS) != IX_OK;
    failures += call(model, 4, 50, 8, 0, 2 * ROWS) != IX_BAD_INDEX;
    failures += call(model, 65, 2, 8, 0, ROWS) != IX_BAD_SIZE;
    return failures;
}
