repo:
  namespace: preftune
  api: v2.0
