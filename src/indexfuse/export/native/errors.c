/* The messages of failed calls. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "program.h"

ix_status fail(ix_error *error, ix_status status, const char *kind, const char *format, ...) {
    if (!error) return status;
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    error->kind = kind;
    return status;
}

ix_status fail_at_site(ix_error *error, Failure failure) {
    const Site *site = &program.sites[failure.site];
    enum { LONGEST_NUMBER = 21 };
    char text[sizeof error->message], *end = text;
    for (const char *next = site->message; *next && end < text + sizeof text - LONGEST_NUMBER; next++) {
        if (*next == 1) end += snprintf(end, LONGEST_NUMBER, site->is_unsigned ? "%" PRIu64 : "%" PRId64, failure.first);
        else if (*next == 2) end += snprintf(end, LONGEST_NUMBER, "%" PRId64, failure.second);
        else *end++ = *next;
    }
    *end = 0;
    return fail(error, site->is_index ? IX_BAD_INDEX : IX_BAD_VALUE, site->kind, "%s", text);
}
