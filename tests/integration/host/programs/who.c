/* A stand-in for any library. It says which copy it is. */
#ifdef NEEDS
extern const char *NEEDS(void);
const char *who(void) { return NEEDS(); }
#else
const char *who(void) { return WHO; }
const char *deeper(void) { return WHO; }
#endif
