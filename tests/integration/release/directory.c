/* A name service that knows one user, as sssd or nslcd would for LDAP. */
#include <nss.h>
#include <pwd.h>
#include <stddef.h>

enum nss_status _nss_directory_getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t size, int *error) {
    if (uid != 4711) return NSS_STATUS_NOTFOUND;
    *entry = (struct passwd){"remote.user", "*", 4711, 4711, "Surname, Name", "/var/tmp", "/bin/sh"};
    return NSS_STATUS_SUCCESS;
}
