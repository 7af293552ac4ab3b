// bcc insists on a kernel source tree. This folder is the least that its own preamble accepts;
// the probe takes every offset from BTF instead.
#define CONFIG_BPF_SYSCALL 1
