package protocol_test

import (
	"reflect"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// plantHosts gives every list in v one element and every host field a value, and counts those fields.
func plantHosts(v reflect.Value) (planted int) {
	switch v.Kind() {
	case reflect.Pointer:
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		return plantHosts(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		return plantHosts(v.Index(0))
	case reflect.Struct:
		for field, value := range v.Fields() {
			switch {
			case !field.IsExported():
			case strings.HasSuffix(field.Name, "Host") && value.Kind() == reflect.String:
				value.SetString("real-broker")
				planted++
			default:
				planted += plantHosts(value)
			}
		}
	default:
	}
	return planted
}

// A new kmsg can bring a new address field. One that is not rewritten sends clients past the proxy.
func TestEveryBrokerAddressInKmsgIsFound(t *testing.T) {
	notBrokers := map[kmsg.Key]string{
		kmsg.DescribeACLs: "ACL hosts", kmsg.DeleteACLs: "ACL hosts",
		kmsg.DescribeGroups: "members", kmsg.ConsumerGroupDescribe: "members", kmsg.ShareGroupDescribe: "members",
		kmsg.StreamsGroupHeartbeat: "members", kmsg.StreamsGroupDescribe: "members",
		kmsg.Vote: "controllers", kmsg.BeginQuorumEpoch: "controllers", kmsg.EndQuorumEpoch: "controllers",
		kmsg.DescribeQuorum: "controllers", kmsg.FetchSnapshot: "controllers", kmsg.UpdateRaftVoter: "controllers",
	}
	for key := range kmsg.Key(kmsg.MaxKey + 1) {
		resp := key.Response()
		if resp == nil || notBrokers[key] != "" {
			continue
		}
		planted := plantHosts(reflect.ValueOf(resp))
		k.Equal(t, "address fields found in "+key.Name(), len(protocol.Addresses(resp)), planted)
		for version := range resp.MaxVersion() + 1 {
			resp.SetVersion(version)
			if !protocol.CarriesAddresses(key, version) && planted > 0 {
				// Tagged fields are encoded at every flexible version, but brokers send them only from their KIP on.
				k.Equal(t, key.Name()+" has an unrewritten address field", !resp.IsFlexible() && strings.Contains(string(resp.AppendTo(nil)), "real-broker"), false)
			}
		}
	}
}
