apiVersion: apps/v1
kind: Deployment
metadata:
  name: fedexec-worker
spec:
  # A coordinator holds one connection to a site, and one process owns the state.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: fedexec-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fedexec-worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9470"
    spec:
      automountServiceAccountToken: false
      # A service called fedexec would otherwise set FEDEXEC_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      nodeSelector:
        kubernetes.io/arch: amd64
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: fedexec
          args: [worker, --host, 0.0.0.0]
          envFrom:
            - configMapRef: {name: fedexec-settings}
          env:
            - {name: FEDEXEC_METRICS_PORT, value: "0.0.0.0:9470"}
            # The worker would otherwise count all of the node's cores.
            - name: FEDEXEC_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: limits.cpu
          ports:
            - {name: grpc, containerPort: 8470}
            - {name: metrics, containerPort: 9470}
          # Kubernetes' gRPC probe cannot present a certificate.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: certs, mountPath: /certs, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # The site's own claim, which these manifests do not make.
        - name: data
          persistentVolumeClaim: {claimName: fedexec-data, readOnly: true}
        - name: certs
          secret: {secretName: fedexec-certs, defaultMode: 0440}
        - name: state
          persistentVolumeClaim: {claimName: fedexec-state}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
