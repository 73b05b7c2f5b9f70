/* What the stand-in's cuTensorMapEncodeTiled writes, and its tensor copies read. */
#include <stdint.h>

typedef struct {
    const char* data;
    int64_t extents[3], strides[2];
    int box[2], size, swizzles;
} MockTensorMap;
