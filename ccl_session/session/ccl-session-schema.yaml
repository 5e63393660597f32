# The JSON Schema of the settings, in the form that Dask uses for its own.
properties:
  ccl-session:
    type: object
    additionalProperties: false
    properties:
      backend:
        enum: [auto, nccl, rccl, ucx, tcp]
        description: The first that every member can run, or this one and no other.
      prows:
        type: [integer, "null"]
        minimum: 1
        description: Rows of the grid.
      pcols:
        type: [integer, "null"]
        minimum: 1
        description: Columns of the grid.
      mesh:
        type: [object, "null"]
        minProperties: 1
        additionalProperties: {type: integer, minimum: 1}
        description: The names and sizes of the axes, of which the last varies fastest.
      n-workers:
        type: [integer, "null"]
        minimum: 1
        description: Wait for this many workers, and take that many.
      min-workers:
        type: [integer, "null"]
        minimum: 1
        description: Go on with this many workers, if n-workers are not there in time.
      retries:
        type: integer
        minimum: 0
        description: How often a job is run again after a worker was lost.
      comms-p2p:
        type: boolean
        description: On a GPU backend, also connect UCX for tagged messages.
      nccl-root-location:
        enum: [worker, scheduler, client]
        description: Where the unique ID is made.
      timeout:
        type: [number, string]
        description: How long one call, or a silent member, is waited for.
      init-timeout:
        type: [number, string]
        description: How long workers are waited for, and how long connecting them may take.
      check:
        type: boolean
        description: On a GPU backend, compare each call across ranks before it runs.
      share-gpu:
        type: boolean
        description: Let several ranks use one GPU.
      interface:
        type: [string, "null"]
        description: The network interface, if not that of Dask's worker.
      verbose:
        type: boolean
        description: Print what the session does.
      streams-per-handle:
        type: integer
        minimum: 0
        description: The length of handle.streams.
      shared-memory:
        type: boolean
        description: On a host backend, let ranks of one host talk through shared memory.
      blocking-collectives:
        type: boolean
        description: On a GPU backend, run collectives on blocking communicators, which is faster.
      library:
        type: [string, "null"]
        description: The file of NCCL or RCCL on the workers, or its folder.
      progress:
        type: [boolean, "null"]
        description: Show progress bars. By default only in a notebook or on a terminal.
