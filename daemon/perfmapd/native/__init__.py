"""The typed border with C (native/perfmapd.h). Nothing outside this package sees cffi."""
