"""The compiler. Kernel authors import `oxide.lang`; nothing here is public."""
