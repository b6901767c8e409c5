/* Whether this CPU can run the compiled code. The C around that code is built for any CPU. */
#include "program.h"

static const char *missing_feature;

#ifdef __x86_64__
#include <cpuid.h>

static int has(const Feature *feature) {
    unsigned words[4], state = 0;
    if (__get_cpuid(1, words, words + 1, words + 2, words + 3) && words[2] & bit_OSXSAVE) {
        __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
    }
    return __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3) &&
           words[feature->word] >> feature->bit & 1 && (state & feature->state) == feature->state;
}
#else
static int has(const Feature *feature) { return (void)feature, 0; } /* other targets need none */
#endif

void find_features(void) {
    for (int k = 0; k < program.feature_count && !missing_feature; k++) {
        if (!has(&program.features[k])) missing_feature = program.features[k].name;
    }
}

ix_status check_features(ix_error *error) {
    if (!missing_feature) return IX_OK;
    return fail(error, IX_BAD_MACHINE, "DeviceError",
                "This CPU lacks %s, which the library was built for. Export it again with another target.", missing_feature);
}
