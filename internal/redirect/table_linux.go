package redirect

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const chainName = "output"

func table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: Table}
}

// Install replaces the table in one transaction, so that no connection slips past between the old rules and the new.
func Install(rules Rules) error {
	var netfilter nftables.Conn
	netfilter.DelTable(netfilter.AddTable(table())) // adding it first keeps the deletion from failing
	own := netfilter.AddTable(table())
	// It runs before the usual priority, so that a connection is taken before another table translates its destination,
	// as kube-proxy does for a Service. The proxy's own connection then gets that translation.
	chain := netfilter.AddChain(&nftables.Chain{
		Table: own, Name: chainName, Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityRef(*nftables.ChainPriorityNATDest - 1),
	})
	const register, destinationPort = 1, 2
	for _, ports := range rules.Ports {
		netfilter.AddRule(&nftables.Rule{Table: own, Chain: chain, Exprs: []expr.Any{
			&expr.Meta{Key: expr.MetaKeySKUID, Register: register},
			&expr.Cmp{Op: expr.CmpOpNeq, Register: register, Data: binaryutil.NativeEndian.PutUint32(rules.SkipUID)},
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register},
			&expr.Cmp{Op: expr.CmpOpEq, Register: register, Data: []byte{unix.IPPROTO_TCP}},
			&expr.Payload{Base: expr.PayloadBaseTransportHeader, Offset: destinationPort, Len: 2, DestRegister: register},
			ports.match(register),
			&expr.Immediate{Register: register, Data: binaryutil.BigEndian.PutUint16(rules.To)},
			&expr.Redir{RegisterProtoMin: register, Flags: unix.NF_NAT_RANGE_PROTO_SPECIFIED},
		}})
	}
	return explain(netfilter.Flush())
}

func (p Ports) match(register uint32) expr.Any {
	first, last := binaryutil.BigEndian.PutUint16(p.First), binaryutil.BigEndian.PutUint16(p.Last)
	if p.First == p.Last {
		return &expr.Cmp{Op: expr.CmpOpEq, Register: register, Data: first}
	}
	return &expr.Range{Op: expr.CmpOpEq, Register: register, FromData: first, ToData: last}
}

// Installed reads back what Install has written. The rules have no ports if there is no table.
func Installed() (rules Rules, err error) {
	var netfilter nftables.Conn
	tables, err := netfilter.ListTablesOfFamily(nftables.TableFamilyINet)
	if err != nil || !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == Table }) {
		return rules, explain(err)
	}
	installed, err := netfilter.GetRules(table(), &nftables.Chain{Name: chainName})
	for _, rule := range installed {
		for _, e := range rule.Exprs {
			rules.read(e)
		}
	}
	return rules, explain(err)
}

func (r *Rules) read(e expr.Any) {
	const portBytes, uidBytes = 2, 4
	port := binaryutil.BigEndian.Uint16
	switch e := e.(type) {
	case *expr.Cmp:
		if len(e.Data) == uidBytes {
			r.SkipUID = binaryutil.NativeEndian.Uint32(e.Data)
		} else if len(e.Data) == portBytes {
			r.Ports = append(r.Ports, Ports{port(e.Data), port(e.Data)})
		}
	case *expr.Range:
		if len(e.FromData) == portBytes {
			r.Ports = append(r.Ports, Ports{port(e.FromData), port(e.ToData)})
		}
	case *expr.Immediate:
		if len(e.Data) == portBytes {
			r.To = port(e.Data)
		}
	}
}

// Remove deletes the table, if there is one.
func Remove() (existed bool, err error) {
	var netfilter nftables.Conn
	netfilter.DelTable(table())
	if err = netfilter.Flush(); errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, explain(err)
}

func explain(err error) error {
	switch {
	case errors.Is(err, os.ErrPermission):
		return errors.New("changing nftables rules needs root, or in a container the capability NET_ADMIN")
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EAFNOSUPPORT):
		return fmt.Errorf("this kernel lacks nftables with NAT for the inet family, which needs Linux 5.2 and the modules nft_chain_nat and nft_redir: %w", err)
	}
	return err
}
