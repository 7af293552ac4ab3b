// bcc has no C library's headers. This is what records.h needs of this one.
#pragma once

typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
