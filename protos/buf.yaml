version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Generate and GenerateStream take and give the same messages, so that a client can switch between them.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
