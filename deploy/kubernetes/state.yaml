apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedexec-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
