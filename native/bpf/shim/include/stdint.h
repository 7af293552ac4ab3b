// bcc has no C library's headers. This is what the records and messages need of this one.
#pragma once

typedef unsigned char uint8_t;
typedef int int32_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;
