ccl-session:
  backend: auto
  prows: null
  pcols: null
  n-workers: null
  comms-p2p: false
  nccl-root-location: worker
  timeout: 600
  init-timeout: 60
  check: false
  share-gpu: false
  interface: null
  verbose: false
  streams-per-handle: 0
  shared-memory: true
  blocking-collectives: true
  library: null
  progress: null
