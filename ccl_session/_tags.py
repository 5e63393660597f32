"""The tag of the object messages that ccl_session sends on a user's communicator."""

#: Of PyTorch's ``async_save``. ``ANY_TAG`` doesn't match it, and no program would choose it.
CHECKPOINT_TAG = 0xCC15_E551_7C4E_C4B0
