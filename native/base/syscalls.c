// The system calls that Python does not wrap. Numbers and layouts come from the target's headers.
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/kcmp.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/api.h"
#include "base/checked.h"

int pm_compare_spaces(int pid, int other_pid) {
    return checked(syscall(SYS_kcmp, pid, other_pid, KCMP_VM, 0, 0));
}

int pm_file_handle(const char *path, uint32_t *words) {
    union {
        struct file_handle handle;
        char room[sizeof(struct file_handle) + PM_HANDLE_WORDS * sizeof *words];
    } found = {.handle.handle_bytes = PM_HANDLE_WORDS * sizeof *words};
    int mount;
    if (name_to_handle_at(AT_FDCWD, path, &found.handle, &mount, AT_SYMLINK_FOLLOW))
        return -errno;
    memcpy(words, found.handle.f_handle, found.handle.handle_bytes);
    return (int)(found.handle.handle_bytes / sizeof *words);
}

int pm_cgroup_open(int mount_fd, uint64_t id) {
    union {
        struct file_handle handle;
        char room[sizeof(struct file_handle) + sizeof id];
    } sought = {.handle = {.handle_bytes = sizeof id, .handle_type = 0xfe}};  // FILEID_KERNFS
    memcpy(sought.room + sizeof(struct file_handle), &id, sizeof id);
    return checked(open_by_handle_at(mount_fd, &sought.handle, O_PATH | O_CLOEXEC));
}

int pm_drop_privileges(uint32_t uid, uint32_t gid) {
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        return -errno;
    if (geteuid() == 0) {
        // In a container root may have no other identity to take, or no right to take it. It still
        // loses its capabilities below.
        if (setgroups(0, NULL) && errno != EPERM)
            return -errno;
        if ((setresgid(gid, gid, gid) || setresuid(uid, uid, uid)) && errno != EINVAL &&
            errno != EPERM)
            return -errno;
    }
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {{0}};
    return checked(syscall(SYS_capset, &header, none));
}

uint64_t pm_mount_id(int fd) {
    enum { MOUNT_ID = 0x1000, UNIQUE_MOUNT_ID = 0x4000 };  // the second is newer than some headers
    struct statx found;
    bool has_id = !statx(fd, "", AT_EMPTY_PATH, MOUNT_ID | UNIQUE_MOUNT_ID, &found) &&
                  found.stx_mask & (MOUNT_ID | UNIQUE_MOUNT_ID);
    return has_id ? found.stx_mnt_id : 0;
}

int pm_inotify_open(void) {
    return checked(inotify_init1(IN_CLOEXEC));
}

int pm_inotify_add(int inotify_fd, const char *path, uint32_t mask) {
    return checked(inotify_add_watch(inotify_fd, path, mask));
}

int pm_inotify_remove(int inotify_fd, int watch) {
    return checked(inotify_rm_watch(inotify_fd, watch));
}
