/* Preloaded into Chromium, which drops its requests, also to loopback, when it hears that an interface has
   changed. Tests on other workers make bridges. It has no switch for that, but does without this socket. */
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int family, int type, int protocol) {
    if (family != AF_NETLINK) return syscall(SYS_socket, family, type, protocol);
    errno = EAFNOSUPPORT;
    return -1;
}
