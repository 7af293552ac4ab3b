// Reads line tables from stdin: minor, first line, size, each byte, and the size of the code. For
// each it prints the line of every instruction, or 0.
#include <stdio.h>
#include <stdlib.h>

#include "runtimes/line_tables.h"

int main(void) {
    struct line_table table = {0};
    while (scanf("%hhu %d %zu", &table.minor, &table.first_line, &table.size) == 3) {
        uint8_t *bytes = malloc(table.size);
        int code_size;
        for (size_t i = 0; i < table.size; i++)
            if (scanf("%hhu", &bytes[i]) != 1)
                return 1;
        if (scanf("%d", &code_size) != 1)
            return 1;
        table.bytes = bytes;
        for (int offset = 0; offset < code_size; offset += 2)
            printf("%ld ", line_at(&table, offset));
        puts("");
        free(bytes);
    }
}
