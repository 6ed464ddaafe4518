# Fill in the output of `coordinator token`. A coordinator refuses to start with an empty one.
apiVersion: v1
kind: Secret
metadata:
  name: meshcoord-token
stringData:
  token: ""
