# Not run on a real cluster. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: byways
spec:
  entrypoint: byways demo rl --out /results/rl
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # so that it gets no hosts
      template:
        spec:
          containers:
            - name: head
              image: YOUR-IMAGE  # built from deploy/Dockerfile
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: byways-results}
    workerGroupSpecs:
      - groupName: hosts
        replicas: 3  # one for each slice
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR-IMAGE
                resources:
                  limits: {cpu: 4, memory: 16Gi}
