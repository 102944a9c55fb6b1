# A pair and a witness. Put in your image, which needs a POSIX sh and your program as `twinlog`. In the namespace bank:
#
#   twinlog init cluster --data-in /var/lib/twinlog \
#     --hosts twinlog-0.twinlog.bank.svc,twinlog-1.twinlog.bank.svc,twinlog-2.twinlog.bank.svc
#   kubectl -n bank create secret generic twinlog --from-file=cluster/twinlog.toml \
#     --from-file=cluster/keys/{ca.pem,nodes.token,{a,b,witness}.{pem,key}}
#   kubectl -n bank apply -f kubernetes.yaml
#
# When all three pods run, form the cluster, once. None is ready before that.
#
#   kubectl -n bank exec -i twinlog-0 -- \
#     sh -c 'TWINLOG_TOKEN=$(cat) twinlog -C /etc/twinlog member found' <cluster/keys/admin.token
#
# The pods of a StatefulSet share their Secret, so each can read the keys of all three nodes.
apiVersion: v1
kind: Service
metadata:
  name: twinlog
spec:
  clusterIP: None
  # Nodes must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector: {app: twinlog}
  ports:
    - {name: client, port: 7400}
    - {name: peer, port: 7401}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: twinlog
spec:
  serviceName: twinlog
  replicas: 3
  # No node is ready alone. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app: twinlog}
  template:
    metadata:
      labels: {app: twinlog}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: twinlog}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        runAsGroup: 7400
        fsGroup: 7400
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: twinlog
          image: registry.example.com/your-application:1.0
          command:
            - sh
            - -c
            - |
              case $POD in *-0) node=a ;; *-1) node=b ;; *-2) node=witness ;; esac
              exec twinlog -C /etc/twinlog node "$node" --log-format json
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 7400}
            - {name: peer, containerPort: 7401}
          startupProbe:
            httpGet: {scheme: HTTPS, port: client, path: /healthz}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {scheme: HTTPS, port: client, path: /healthz}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {scheme: HTTPS, port: client, path: /readyz}
            periodSeconds: 2
          resources:
            # The whole state is in memory.
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/twinlog, readOnly: true}
            - {name: data, mountPath: /var/lib/twinlog}
      volumes:
        - name: settings
          secret:
            secretName: twinlog
            defaultMode: 0440 # A node refuses keys that everyone can read. It reads these through fsGroup.
            items:
              - {key: twinlog.toml, path: twinlog.toml}
              - {key: ca.pem, path: keys/ca.pem}
              - {key: nodes.token, path: keys/nodes.token}
              - {key: a.pem, path: keys/a.pem}
              - {key: a.key, path: keys/a.key}
              - {key: b.pem, path: keys/b.pem}
              - {key: b.key, path: keys/b.key}
              - {key: witness.pem, path: keys/witness.pem}
              - {key: witness.key, path: keys/witness.key}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: twinlog
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: twinlog}
