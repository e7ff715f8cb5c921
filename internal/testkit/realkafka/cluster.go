package realkafka

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/testkit/slowlink"
)

// Options describes a cluster.
type Options struct {
	// Version is a Kafka version: 2.0.0, or one that runs without ZooKeeper.
	Version string
	// Brokers is their number. With more than one, the controller is a process of its own, so any may be killed.
	Brokers int
	// Properties are further lines of every broker's server.properties.
	Properties []string
	// ClusterProperties are for the controller too.
	ClusterProperties []string
	// Listeners names further listeners of each broker. Properties must map them to a security protocol, unless
	// they are named after one.
	Listeners []string
	// ListenersAt is Listeners for a single broker, with the address of each.
	ListenersAt map[string]string
	// RoundTrip, if not 0, gives each broker a further listener, which it advertises at the near end of a link with that
	// round trip. Properties must then leave the map of security protocols alone.
	RoundTrip time.Duration
}

const distant = "DISTANT"

// Broker is one broker's process. Its Address is its PLAINTEXT listener.
type Broker struct {
	Process
	ID        int32
	Listeners map[string]string
	// Link is nil without a RoundTrip.
	Link *slowlink.Link
}

// Cluster is a running cluster.
type Cluster struct {
	Options
	Nodes []*Broker
	// Admin talks straight to the brokers.
	Admin *kadm.Client

	id, dir     string
	classpath   string
	coordinator *Process // ZooKeeper, or a controller of its own
}

// Start starts a cluster and waits until all its brokers have joined.
func Start(options Options) (*Cluster, error) {
	dir, err := os.MkdirTemp("", "batchfit-kafka")
	if err != nil {
		return nil, err
	}
	c := &Cluster{Options: options, id: base64.RawURLEncoding.EncodeToString([]byte(rand.Text()[:16])), dir: dir}
	if err := c.start(); err != nil {
		c.Close()
		return nil, fmt.Errorf("starting Kafka %s: %w", options.Version, err)
	}
	return c, nil
}

// Addr returns the brokers' addresses, separated by commas.
func (c *Cluster) Addr() string {
	var addresses []string
	for _, node := range c.Nodes {
		addresses = append(addresses, node.Address)
	}
	return strings.Join(addresses, ",")
}

// DistantAddr is Addr over the slow links.
func (c *Cluster) DistantAddr() string {
	var addresses []string
	for _, node := range c.Nodes {
		addresses = append(addresses, node.Link.Addr().String())
	}
	return strings.Join(addresses, ",")
}

// Close kills the cluster and removes its data.
func (c *Cluster) Close() {
	if c.Admin != nil {
		c.Admin.Close()
	}
	for _, node := range c.Nodes {
		if node.Stop(os.Kill); node.Link != nil {
			_ = node.Link.Close()
		}
	}
	if c.coordinator != nil {
		c.coordinator.Stop(os.Kill)
	}
	_ = os.RemoveAll(c.dir)
}

func (c *Cluster) usesZooKeeper() bool { return strings.HasPrefix(c.Version, "2.") }

func (c *Cluster) start() (err error) {
	artifacts := []string{"org.apache.kafka:kafka_2.13:" + c.Version}
	if c.usesZooKeeper() { // later ZooKeeper 3.4 clients cannot connect on Java 17
		artifacts = []string{"org.apache.kafka:kafka_2.11:" + c.Version, "org.apache.zookeeper:zookeeper:3.4.12"}
	}
	if c.classpath, err = Classpath(artifacts...); err != nil {
		return err
	}
	coordinator := FreeAddress(0)
	if err := c.startCoordinator(coordinator); err != nil {
		return err
	}
	for id := range int32(c.Brokers) {
		node := &Broker{ID: id + 1, Listeners: map[string]string{"PLAINTEXT": FreeAddress(0)}}
		for _, name := range c.Listeners {
			node.Listeners[name] = FreeAddress(0)
		}
		maps.Copy(node.Listeners, c.ListenersAt)
		if c.RoundTrip != 0 {
			node.Listeners[distant] = FreeAddress(0)
			if node.Link, err = slowlink.New(node.Listeners[distant], c.RoundTrip); err != nil {
				return err
			}
		}
		node.Address = node.Listeners["PLAINTEXT"]
		c.Nodes = append(c.Nodes, node)
		if err := c.startKafka(&node.Process, fmt.Sprint("broker", node.ID), c.brokerProperties(node, coordinator)); err != nil {
			return err
		}
	}
	for _, node := range c.Nodes {
		if err := node.WaitUp(); err != nil {
			return err
		}
	}
	return c.connect()
}

func (c *Cluster) startCoordinator(address string) error {
	switch {
	case c.usesZooKeeper():
		host, port, _ := strings.Cut(address, ":")
		file, err := c.write("zookeeper", []string{"dataDir=" + filepath.Join(c.dir, "zookeeper"), "clientPortAddress=" + host, "clientPort=" + port, "forceSync=no"})
		if err != nil {
			return err
		}
		c.coordinator = &Process{Args: Java(c.classpath, "org.apache.zookeeper.server.ZooKeeperServerMain", file), LogFile: file + ".log", Address: address}
		return c.coordinator.Restart(os.Kill)
	case c.Brokers > 1:
		c.coordinator = &Process{Address: address}
		return c.startKafka(c.coordinator, "controller", slices.Concat(quorumProperties(controllerID, address), []string{
			"process.roles=controller", fmt.Sprint("node.id=", controllerID), "listeners=CONTROLLER://" + address,
		}))
	}
	return nil
}

const controllerID = 100

// quorumProperties make a killed broker's partitions fail over in about 3 s, not 9.
func quorumProperties(id int32, address string) []string {
	return []string{
		fmt.Sprintf("controller.quorum.voters=%d@%s", id, address), "controller.listener.names=CONTROLLER",
		"broker.heartbeat.interval.ms=500", "broker.session.timeout.ms=3000",
	}
}

func (c *Cluster) brokerProperties(node *Broker, coordinator string) []string {
	var bound, advertised []string
	for name, address := range node.Listeners {
		if bound = append(bound, name+"://"+address); name == distant {
			address = node.Link.Addr().String()
		}
		advertised = append(advertised, name+"://"+address)
	}
	listeners := "listeners=" + strings.Join(bound, ",")
	properties := []string{
		"advertised.listeners=" + strings.Join(advertised, ","), "group.initial.rebalance.delay.ms=0", "log.cleaner.dedupe.buffer.size=2097152",
		"offsets.topic.num.partitions=1", "transaction.state.log.num.partitions=1", "transaction.state.log.min.isr=1",
		fmt.Sprint("offsets.topic.replication.factor=", c.Brokers), fmt.Sprint("transaction.state.log.replication.factor=", c.Brokers),
		"auto.create.topics.enable=false",
		"log.retention.ms=-1", // test records have fixed, old timestamps, and would be deleted in the middle of a test
	}
	if node.Link != nil {
		properties = append(properties, "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"+distant+":PLAINTEXT")
	}
	switch {
	case c.usesZooKeeper():
		properties = append(properties, fmt.Sprint("broker.id=", node.ID), "zookeeper.connect="+coordinator, "zookeeper.session.timeout.ms=30000", listeners)
	case c.Brokers > 1:
		properties = append(properties, fmt.Sprint("node.id=", node.ID), "process.roles=broker", listeners)
		properties = append(properties, quorumProperties(controllerID, coordinator)...)
	default:
		properties = append(properties, fmt.Sprint("node.id=", node.ID), "process.roles=broker,controller", listeners+",CONTROLLER://"+coordinator)
		properties = append(properties, quorumProperties(node.ID, coordinator)[:2]...)
	}
	return append(properties, c.Properties...)
}

func (c *Cluster) startKafka(p *Process, name string, properties []string) error {
	file, err := c.write(name, slices.Concat(properties, c.ClusterProperties, []string{"log.dirs=" + filepath.Join(c.dir, name)}))
	if err != nil {
		return err
	}
	if !c.usesZooKeeper() {
		format := Java(c.classpath, "kafka.tools.StorageTool", "format", "-t", c.id, "-c", file)
		if out, err := Command(format[0], format[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("formatting storage: %w\n%s", err, out)
		}
	}
	p.Args, p.LogFile = Java(c.classpath, "kafka.Kafka", file), file+".log"
	return p.Start()
}

func (c *Cluster) write(name string, lines []string) (file string, err error) {
	file = filepath.Join(c.dir, name+".properties")
	return file, os.WriteFile(file, []byte(strings.Join(lines, "\n")+"\n"), 0o644)
}

func (c *Cluster) connect() error {
	client, err := kgo.NewClient(kgo.SeedBrokers(strings.Split(c.Addr(), ",")...), kgo.MetadataMinAge(10*time.Millisecond))
	if err != nil {
		return err
	}
	c.Admin = kadm.NewClient(client)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var metadata kadm.Metadata
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if metadata, err = c.Admin.BrokerMetadata(ctx); err == nil && len(metadata.Brokers) == c.Brokers && metadata.Controller >= 0 {
			return nil
		}
	}
	err = errors.Join(fmt.Errorf("of the brokers, only %v joined", metadata.Brokers.NodeIDs()), err)
	for _, node := range c.Nodes {
		err = fmt.Errorf("%w\nbroker %d:\n%s", err, node.ID, node.Output(2000))
	}
	return err
}
